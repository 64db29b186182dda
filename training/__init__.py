"""Data sets, losses, the loop and evaluation."""
