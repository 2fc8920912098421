"""Backbones, text heads, objectives, decoding and weight formats: torch only."""
