"""The transformer head, and decoding with it."""
