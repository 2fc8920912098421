"""Search by text or image, in a folder or in an index."""
