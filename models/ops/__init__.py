"""Box geometry, RoIAlign, decoding and small layers."""
