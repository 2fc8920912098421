# Task ablation: the forward decoder alone.
model:
  objective: captioning
