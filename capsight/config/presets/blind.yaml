# The language-only control.
model:
  backbone: {name: blind}
