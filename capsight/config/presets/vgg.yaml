# Supervised VGG with batch norm for CIFAR-10, as in Apache SINGA.
extends: resnet20
images:
  train_transforms: [smallest_resize, center_crop, normalize]
  statistics: per_pixel
model:
  backbone: {name: cifar_vgg, depth: null, shortcut: null}
  classifier: {hidden: 512, dropout: 0.5}
optimizer:
  lr: 0.01
  nesterov: false
  weight_decay: 5e-4
  no_decay: textual\.(dense|output)\.bias
  double_rate: textual\.(dense|output)\.bias
  schedule: {drop_epochs: [], drop_every_epochs: 30, gamma: 0.5}
train:
  epochs: 250
  batch_size: 50
  micro_batch_size: 50
