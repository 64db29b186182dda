"""What each head learns from."""
