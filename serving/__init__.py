"""The HTTP API, its background work and the console."""
