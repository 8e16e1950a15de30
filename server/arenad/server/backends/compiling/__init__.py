"""Compiles in worker processes that can be killed, and remembers the results."""
