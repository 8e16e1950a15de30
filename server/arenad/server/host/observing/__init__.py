"""What the daemon tells of itself: logs, metrics and the audit."""
