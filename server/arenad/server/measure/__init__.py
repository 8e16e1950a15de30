"""Timing a kernel: warming up, sampling, and a GPU's conditions meanwhile."""
