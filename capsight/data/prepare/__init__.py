"""From a dataset to shards."""
