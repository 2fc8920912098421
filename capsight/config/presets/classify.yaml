# Tags: a calibrated head on SigLIP 2, which is frozen. It starts from the classes' names.
images:
  train_transforms: [smallest_resize, center_crop, normalize]
model:
  objective: tagging
  backbone: {name: google/siglip2-base-patch16-224, pretrained: true, frozen: true}
  classifier: {dropout: 0.2}
optimizer:
  name: adamw
  lr: 0.002
  beta2: 0.98
  weight_decay: 0.1
  no_decay: .*(bias|norm.*|bn\d.*)$
  lookahead: {enabled: false}
  schedule: {warmup_epochs: 1}
train:
  epochs: 30
  batch_size: 64
  micro_batch_size: 64
  checks:
    every_epochs: 2
    patience: 5
    keep_best: {metric: val/loss, better: lower}
evaluate:
  captions: null
  tags: {kind: tags}
runtime:
  eval_batch_size: 16
