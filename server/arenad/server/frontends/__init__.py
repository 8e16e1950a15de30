"""Front ends: each translates a wire format into calls on a session, and does nothing else."""
