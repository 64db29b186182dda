"""Networks that turn a backbone's features into boxes, masks, poses and scores."""
