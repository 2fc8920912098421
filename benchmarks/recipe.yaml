# Each recipe changes the preset `small`: ResNet-18 at 64 pixels, a 192-wide head, and AdamW.
rates:
  minutes: 2
  evaluate: &brief
    captions: {step_limit: 2}
  recipes:
    published 0.2 0.03: &published
      optimizer: &sgd {name: sgd, weight_decay: 1e-4, backbone_lr: 0.2, lr: 0.03}
      images.min_crop_area: 0.2
    published 0.2 0.3: {<<: *published, optimizer: {<<: *sgd, lr: 0.3}}
    published 0.03 0.3: {<<: *published, optimizer: {<<: *sgd, backbone_lr: 0.03, lr: 0.3}}

options:
  minutes: 2
  evaluate: *brief
  recipes:
    adamw: {}
    all captions: &all {train.captions_per_image: all}
    and rising: {<<: *all, images.start_resolution: 32}
    and no lookahead: {<<: *all, optimizer.lookahead.enabled: false}
    and muon: {<<: *all, optimizer.name: muon}
    and token term: {<<: *all, train.token_term: 1.0}
    and parallel: {<<: *all, train.parallel_share: 0.25}
    and average: {<<: *all, optimizer.average_decay: 0.95}
