# Search at a third of the cost: DINOv2-small and MiniLM, frozen, each with a small head.
extends: search
data:
  query_columns: []
model:
  backbone: {name: facebook/dinov2-small}
  contrastive:
    hidden: 1024
    dropout: 0.2
    text_tower: {name: sentence-transformers/all-MiniLM-L6-v2}
optimizer:
  lr: 0.002
train:
  epochs: 10
  short_queries: false
  interpolation: []
  checks: {keep_best: {metric: check/retrieval/mean_recall}}
