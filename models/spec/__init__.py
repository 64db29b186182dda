"""What a model is, as records that cards and recipes hold. No torch."""
