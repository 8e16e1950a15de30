"""The daemon. Nothing under this package is public API: use the `arenad` command and `arenad.client`."""
