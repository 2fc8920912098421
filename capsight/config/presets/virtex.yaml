# The published VirTex recipe: a ResNet-50 and a wide head, for 500,000 steps.
vocabulary:
  pieces: 10000
model:
  backbone: {name: resnet50}
  head: {width: 2048, heads: 32, feedforward: 8192, init_std: 0.02}
optimizer:
  name: sgd
  backbone_lr: 0.2
  lr: 0.001
  weight_decay: 1e-4
  schedule: {warmup_steps: 10000}
train:
  steps: 500000
  batch_size: 256
