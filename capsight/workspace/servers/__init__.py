"""Prefect's server and worker, and the MLflow UI."""
