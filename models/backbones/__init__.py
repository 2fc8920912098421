"""Backbones: from a normalised batch to a feature map."""
