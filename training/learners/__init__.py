"""Networks that train whole, each wrapped in a module that takes a batch and returns its losses."""
