# Task ablation: predict the caption's tokens, in no order.
ablates: virtex
model:
  objective: token_classification
