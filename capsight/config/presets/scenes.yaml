# Generated scenes and a tiny model: minutes on a laptop, with no download.
generate:
  scenes: {seed: 0}
data:
  path: data/scenes/captioned
vocabulary:
  pieces: 100
images:
  resolution: 48
  # Crops and colour jitter would make these captions untrue.
  train_transforms: [global_resize, horizontal_flip, normalize]
model:
  backbone: {name: narrow_resnet8}
  head: {width: 64, heads: 8, feedforward: 128, dropout: 0.0, init_std: 0.125}
optimizer:
  name: adamw
  backbone_lr: 0.004
  lr: 0.008
  beta2: 0.95
  weight_decay: 0.05
  schedule: {warmup_steps: 50}
train:
  steps: 1000
  batch_size: 32
evaluate:
  shapes: {kind: linear_probe, data: data/scenes/labelled}
runtime:
  validate_every: 200
