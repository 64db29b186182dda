"""The networks, and the torch-free card that describes them."""
