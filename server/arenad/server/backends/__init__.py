"""The devices: each back end meets the protocols in `core.device`."""
