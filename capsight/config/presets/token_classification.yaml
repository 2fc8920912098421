# Task ablation: predict the caption's tokens, in no order.
model:
  objective: token_classification
