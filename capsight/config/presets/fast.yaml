# The model of `small`, by the options that did best for their time on Flickr8k.
extends: small
images:
  start_resolution: 32
optimizer:
  weight_decay: 0.1
  lookahead: {enabled: false}
train:
  steps: 2200
  captions_per_image: 2
  token_term: 1.0
