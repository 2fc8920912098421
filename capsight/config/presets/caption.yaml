# Captions: a head on DINOv2-small, which is frozen.
vocabulary:
  pieces: 3000
tokenize:
  max_length: 40
images:
  train_transforms: [smallest_resize, center_crop, normalize]
model:
  objective: captioning
  backbone: {name: facebook/dinov2-small, pretrained: true, frozen: true}
  head: {layers: 2, width: 256, heads: 4, feedforward: 768, norm: pre, init_std: 0.04, grid: 4}
optimizer:
  name: muon
  muon_max_side: 256
  lr: 0.002
  beta2: 0.98
  weight_decay: 0.1
  lookahead: {enabled: false}
  schedule: {name: linear, warmup_epochs: 0.25}
train:
  epochs: 6
  batch_size: 32
  captions_per_image: all
  checks:
    every_epochs: 1
    patience: 3
    keep_best: {metric: val/loss, better: lower}
runtime:
  eval_batch_size: 16
