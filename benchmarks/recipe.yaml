# Each recipe changes the preset `small`: ResNet-18 at 64 pixels, a 192-wide head, and AdamW.
rates:
  minutes: 4
  evaluate: &brief
    captions: {step_limit: 4}
  recipes:
    published 0.2 0.03: &published
      optimizer: &sgd {name: sgd, weight_decay: 1e-4, backbone_lr: 0.2, lr: 0.03}
      images.min_crop_area: 0.2
    published 0.2 0.1: {<<: *published, optimizer: {<<: *sgd, lr: 0.1}}
    published 0.03 0.1: {<<: *published, optimizer: {<<: *sgd, backbone_lr: 0.03, lr: 0.1}}

options:
  minutes: 4
  evaluate: *brief
  recipes:
    adamw: {}
    all captions: {train.captions_per_image: all}
    rising resolution: {images.start_resolution: 32}
    no lookahead: {optimizer.lookahead.enabled: false}
    muon: {optimizer.name: muon}
    token term: {train.token_term: 1.0}
    parallel: {train.parallel_share: 0.25}
    average: {optimizer.average_decay: 0.95}
