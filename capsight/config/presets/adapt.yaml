# A better backbone for your images: any published one, with its last blocks trained against MiniLM.
extends: search_small
images:
  train_transforms: [random_resized_crop, horizontal_flip, normalize]
  min_crop_area: 0.5
model:
  backbone: {name: timm/resnet18.a1_in1k, frozen: false, trained_blocks: 4}
  contrastive: {hidden: 0, dropout: 0.0}
optimizer:
  backbone_lr: 0.0002
  lr: 0.001
  weight_decay: 0.05
  schedule: {warmup_epochs: 0.5}
train:
  epochs: 5
  batch_size: 32
  micro_batch_size: 32
  checks: {every_epochs: 1, patience: 2}
