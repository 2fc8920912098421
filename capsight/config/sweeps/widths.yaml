# The published ablation of the head's width.
presets: [width512, width768, width1024, []]
