# The published ablation of the backbone, at width 1024.
presets: [width1024, wide_resnet50, resnet101]
