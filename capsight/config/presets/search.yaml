# Search and zero-shot classification: SigLIP 2, frozen, with an adapter on each tower.
data:
  query_columns: auto
images:
  train_transforms: [smallest_resize, center_crop, normalize]
model:
  objective: contrastive
  backbone: {name: google/siglip2-base-patch16-224, pretrained: true, frozen: true}
  contrastive:
    dropout: 0.1
    text_tower: {name: paired, frozen: true}
optimizer:
  name: adamw
  backbone_lr: 0.00002
  lr: 0.001
  beta2: 0.98
  weight_decay: 0.1
  no_decay: .*(bias|log_scale|norm.*|bn\d.*)$
  lookahead: {enabled: false}
  schedule: {warmup_epochs: 1}
train:
  epochs: 14
  batch_size: 128
  micro_batch_size: 128
  captions_per_image: all
  short_queries: true
  interpolation: [0.2, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9]
  checks:
    every_epochs: 2
    patience: 3
    tasks:
      retrieval: {kind: retrieval, short_queries: true}
    keep_best: {metric: check/retrieval/recall_and_short_map, better: higher}
evaluate:
  captions: null
  retrieval: {kind: retrieval, short_queries: true}
runtime:
  eval_batch_size: 16
