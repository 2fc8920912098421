"""Batch prediction over a source of images, and the drift test."""
