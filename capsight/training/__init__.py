"""The optimiser and the one trainer."""
