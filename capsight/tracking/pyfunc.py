"""The loader module that versions registered by earlier releases name in their MLmodel file."""

from capsight.serving.mlflow_model import _load_pyfunc

__all__ = ["_load_pyfunc"]
