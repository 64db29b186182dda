"""The detectors that Union-over-Intersections is tried on. Each only makes `Predictions`."""
