"""The status page, its metrics and its health check."""
