"""The folder a user works in, and its local servers."""
