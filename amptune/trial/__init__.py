"""One short training: its data, its loop, its health checks and its ranks."""
