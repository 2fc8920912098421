"""Faster kernels for training on a CPU. `converter` swaps them in."""
