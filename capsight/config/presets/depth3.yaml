# Depth ablation.
extends: width1024
model:
  head: {layers: 3}
