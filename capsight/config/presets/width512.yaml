# Width ablation.
ablates: virtex
model:
  head: {width: 512, heads: 8, feedforward: 2048}
