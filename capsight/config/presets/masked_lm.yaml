# Task ablation: fill in masked tokens.
ablates: virtex
model:
  objective: masked_lm
