"""Clips, live sources and tracking."""
