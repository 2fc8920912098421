"""Reading a dataset that is larger than a host, a few shards at a time."""
