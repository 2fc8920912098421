# Task ablation: fill in masked tokens.
model:
  objective: masked_lm
