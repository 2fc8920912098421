# Backbone ablation.
extends: width1024
model:
  backbone: {name: wide_resnet50_2}
