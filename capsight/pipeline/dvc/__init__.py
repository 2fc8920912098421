"""Running DVC, and guarding what it records."""
