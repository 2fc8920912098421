"""Runs in each Python process that a test starts, and takes a quarter off its imports."""

import atexit
import gc

gc.set_threshold(100_000, 50, 100)
atexit.register(gc.freeze)  # Otherwise the exit walks every object of torch and MLflow.
