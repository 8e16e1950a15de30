"""A kernel's source, and the headers that travel with it."""
