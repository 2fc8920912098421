"""The classifier family: a linear head on a backbone's pooled features."""
