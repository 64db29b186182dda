"""What the server keeps between requests: votes and streams."""
