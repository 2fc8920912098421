# The published ablation of the head's depth, at width 1024.
presets: [width1024, depth2, depth3, depth4]
