"""Checks and times configurations on one device."""
