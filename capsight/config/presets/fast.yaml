# The model of `small`, by the options that did best for their time on Flickr8k.
extends: small
images:
  start_resolution: 32
  rise_share: 0.85
  min_crop_area: 0.6
  train_transforms: [random_resized_crop, horizontal_flip, normalize]
model:
  head: {dropout: 0.0}
optimizer:
  name: muon
  muon_max_side: 192
  backbone_lr: 0.003
  lr: 0.004
  weight_decay: 0.1
  lookahead: {enabled: false}
  schedule: {name: linear, warmup_steps: 50}
train:
  steps: 1500
  captions_per_image: 2
  token_term: 1.0
