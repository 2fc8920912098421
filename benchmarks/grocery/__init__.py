"""Searching and tagging the grocery photographs."""
