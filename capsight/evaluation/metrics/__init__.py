"""Metrics, and classifiers on frozen features: plain functions of arrays and words."""
