"""What the client and the daemon both need, besides the wire protocol."""
