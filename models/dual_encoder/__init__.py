"""The dual-encoder family: an image tower and a text tower with one embedding space."""
