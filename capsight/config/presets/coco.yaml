# The published recipe on COCO 2017.
extends: virtex
data:
  format: coco
  # The recipe trains on all of train2017, and chooses nothing by val2017.
  test_split: false
runtime:
  resume: {every_seconds: 600}
