"""Backbones that train end to end: any of timm's, and the paper's necks and Hourglass-104."""
