# Task ablation: predict the image's COCO categories.
model:
  objective: multilabel_classification
data:
  labels: true
