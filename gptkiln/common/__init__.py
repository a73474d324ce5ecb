"""Messages, files, the hub and flags: what every other folder needs."""
