# The language-only control.
ablates: virtex
model:
  backbone: {name: blind}
