"""Readers of tables, whose rows give images their captions or their labels."""
