# Width ablation.
ablates: virtex
model:
  head: {width: 1024, heads: 16, feedforward: 4096}
