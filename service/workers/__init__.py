"""Several processes that speak HTTP, decode and encode, for one process that runs the models."""
