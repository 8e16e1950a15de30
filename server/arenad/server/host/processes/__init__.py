"""The supervisor, the daemon that it keeps running, and what passes between them."""
