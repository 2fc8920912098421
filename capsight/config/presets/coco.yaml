# The published recipe on COCO 2017.
extends: virtex
data:
  format: coco
runtime:
  resume: {every_seconds: 600}
