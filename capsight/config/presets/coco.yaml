# The published recipe on COCO 2017, which is the defaults.
data:
  format: coco
