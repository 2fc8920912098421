"""Published weights: finding, pinning and loading them."""
