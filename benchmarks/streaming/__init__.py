"""Streaming: memory, first batch, rate and accuracy."""
