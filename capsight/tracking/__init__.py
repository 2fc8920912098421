"""The record in MLflow: runs and registered versions."""
