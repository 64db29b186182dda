"""Augmented images, with their labels moved to match."""
