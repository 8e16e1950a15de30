"""`arenad demo`."""
