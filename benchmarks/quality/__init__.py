"""Accuracy, with paired intervals."""
