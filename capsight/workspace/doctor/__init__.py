"""What `capsight doctor` finds out before a run."""
