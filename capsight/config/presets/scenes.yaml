# Generated scenes and a tiny model: minutes on a laptop, with no download.
generate:
  scenes: {seed: 0}
data:
  path: data/scenes/captioned
vocabulary:
  size: 80
images:
  size: 32
  # Crops and colour jitter would make these captions untrue.
  train_transforms: [global_resize, horizontal_flip, normalize]
model:
  backbone: {name: narrow_resnet8}
  head: {width: 64, heads: 4, feedforward: 128, dropout: 0.0}
optimizer:
  name: adamw
  backbone_lr: 0.006
  lr: 0.006
  weight_decay: 0.05
  schedule: {warmup_steps: 50}
train:
  steps: 2000
  batch_size: 32
evaluate:
  shapes: {kind: linear_probe, data: data/scenes/labelled}
runtime:
  log_every: 100
  validate_every: 400
