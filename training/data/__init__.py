"""Readers of labelled data. No torch."""
