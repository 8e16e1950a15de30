"""Reads problem files and T1 files into a `Problem`."""
