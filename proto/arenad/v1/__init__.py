"""The wire protocol, and the conventions that client and server share."""
