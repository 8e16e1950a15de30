"""The config: its settings, its file, and reloading it."""
