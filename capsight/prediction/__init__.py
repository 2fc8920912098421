"""A model at work on many images: predictions, an index, and drift."""
