"""Runs: each is fixed when it is submitted, and works in a folder of its own."""
