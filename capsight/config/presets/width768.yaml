# Width ablation.
ablates: virtex
model:
  head: {width: 768, heads: 12, feedforward: 3072}
