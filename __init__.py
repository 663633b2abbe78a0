"""Feedloom: a self-hosted home feed. The public surface is listed in docs/compatibility.md."""

import os

# Both libraries report usage by default, and read these switches when first imported.
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
