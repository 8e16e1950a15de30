"""What makes the daemon a service: config, logs, files, the audit and the supervisor."""
