"""The expressions in a problem file, of numbers and of arrays."""
