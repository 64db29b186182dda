"""Vote maps: which cells gave a detection its score."""
