"""Sweeps: building, checking and timing one candidate after another."""
