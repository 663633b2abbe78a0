"""The HTTP API: its routes, and what every request passes through."""
