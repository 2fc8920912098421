"""Serving a bundle as an MLflow model."""
