"""What the AMD plugins share."""
