"""Bundles, and the engines that run their graphs."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read as ONNX Runtime is imported
