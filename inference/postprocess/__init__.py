"""From the network's outputs to masks, merged boxes and drawings."""
