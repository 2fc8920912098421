"""Finds what is wrong with a dataset: copies, similar shots, doubtful captions, poor images."""
