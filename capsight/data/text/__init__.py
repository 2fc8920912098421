"""Caption normalisation and tokenization."""
