# Task ablation: the forward decoder alone.
ablates: virtex
model:
  objective: captioning
