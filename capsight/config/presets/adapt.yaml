# A better backbone for your images: any published one, with its last blocks trained against MiniLM.
extends: search_small
images:
  train_transforms: [random_resized_crop, horizontal_flip, color_jitter, normalize]
  min_crop_area: 0.25
model:
  backbone: {name: timm/resnet18.a1_in1k, frozen: false, trained_blocks: 4}
  contrastive: {hidden: 0, dropout: 0.0}
optimizer:
  backbone_lr: 0.001
  transformer_lr: 0.00005
  lr: 0.001
  weight_decay: 0.05
  schedule: {warmup_epochs: 0.5}
train:
  epochs: 6
  batch_size: 32
  micro_batch_size: 32
  checks: {every_epochs: 1, patience: 3}
