# The supervised CIFAR ResNet, with BigDL's defaults.
data:
  path: data/cifar10
images:
  resolution: 32
  train_transforms: [smallest_resize, padded_crop, horizontal_flip, normalize]
model:
  objective: classification
  backbone: {name: cifar_resnet, depth: 20, shortcut: A}
optimizer:
  name: sgd
  lr: 0.1
  backbone_lr: null
  nesterov: true
  weight_decay: 1e-4
  no_decay: ""
  clip_norm: null
  lookahead: {enabled: false}
  schedule: {name: multistep, warmup_steps: 0, drop_epochs: [81, 122]}
train:
  epochs: 165
  batch_size: 128
  micro_batch_size: 128
evaluate:
  captions: null
  test: {kind: classification, data: artifacts/prepared}
runtime:
  validate_every: 500
