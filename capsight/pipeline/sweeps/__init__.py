"""Sweeps: their trials, Optuna's search and pruning."""
