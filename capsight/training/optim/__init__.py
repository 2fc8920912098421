"""The optimiser, its schedule, and the EMA of the weights."""
