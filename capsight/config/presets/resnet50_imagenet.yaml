# The supervised ImageNet ResNet, with BigDL's preprocessing.
extends: resnet20
data:
  path: data/imagenet
images:
  resolution: 224
  resize_to: 256
  train_transforms: [random_resized_crop, horizontal_flip, normalize]
  min_crop_area: 0.08
  statistics: bgr_128
model:
  backbone: {name: imagenet_resnet, depth: 50, shortcut: B}
optimizer:
  schedule: {drop_epochs: [30, 60, 80]}
train:
  epochs: 90
  batch_size: 256
  micro_batch_size: 32
runtime:
  validate_every: 5000
  resume: {every_seconds: 600}
