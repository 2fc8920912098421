"""Typed, frozen, layered settings."""
