# The backbone of `small`, trained on labels.
extends: small
model:
  objective: classification
evaluate:
  captions: null
  test: {kind: classification, data: artifacts/prepared}
