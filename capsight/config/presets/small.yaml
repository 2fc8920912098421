# A small model for some thousands of photographs on a CPU.
vocabulary:
  pieces: 2000
images:
  resolution: 64
  min_crop_area: 0.4
model:
  backbone: {name: resnet18}
  head: {width: 192, heads: 6, feedforward: 512, init_std: 0.07}
optimizer:
  name: adamw
  backbone_lr: 0.002
  lr: 0.003
  beta2: 0.98
  weight_decay: 0.05
  schedule: {warmup_steps: 100}
train:
  steps: 2000
  batch_size: 32
runtime:
  validate_every: 500
