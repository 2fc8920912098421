# Backbone ablation.
extends: width1024
model:
  backbone: {name: resnet101}
