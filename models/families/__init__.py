"""Whole networks, one module for each family that a card can name."""
