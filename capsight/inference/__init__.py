"""Bundles, and the loaded model. Imports no training code."""
