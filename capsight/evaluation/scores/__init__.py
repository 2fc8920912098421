"""Metrics and the classifiers on frozen features: plain functions of arrays and words."""
