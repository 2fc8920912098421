"""The pipeline: its stages, DVC, isolated runs and sweeps."""
