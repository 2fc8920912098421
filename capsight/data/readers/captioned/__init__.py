"""Readers of captioned images."""
