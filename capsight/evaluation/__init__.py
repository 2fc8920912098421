"""Scores for a trained bundle."""
