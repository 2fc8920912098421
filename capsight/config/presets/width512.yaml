# Width ablation.
model:
  head: {width: 512, heads: 8, feedforward: 2048}
