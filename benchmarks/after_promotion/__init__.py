"""What a champion is used for: prediction, an index, drift, int8 and serving."""
