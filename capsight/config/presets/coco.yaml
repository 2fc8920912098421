# The published recipe on COCO 2017, which is the defaults.
data:
  format: coco
runtime:
  resume: {every_seconds: 600}
