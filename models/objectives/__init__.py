"""A file for each family of objectives: its head, its targets and its loss."""
