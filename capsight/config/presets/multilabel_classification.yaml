# Task ablation: predict the image's COCO categories.
ablates: virtex
model:
  objective: multilabel_classification
data:
  labels: true
