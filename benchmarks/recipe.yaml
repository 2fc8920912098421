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

longer_rates:
  minutes: 8
  evaluate: *brief
  recipes:
    published 0.2 0.1: {<<: *published, optimizer: {<<: *sgd, lr: 0.1}}
    published 0.2 0.3: &tuned {<<: *published, optimizer: {<<: *sgd, lr: 0.3}}
    published 0.2 1.0: {<<: *published, optimizer: {<<: *sgd, lr: 1.0}}

together:
  minutes: 4
  evaluate: *brief
  recipes:
    base: &base
      {optimizer.lookahead.enabled: false, images.start_resolution: 32, model.head.dropout: 0.0}
    3 captions: {<<: *base, train.captions_per_image: 3}
    head rate 0.006: {<<: *base, optimizer.lr: 0.006}
    backbone rate 0.0007: {<<: *base, optimizer.backbone_lr: 0.0007}

confirm:
  validations: 6
  evaluate:
    captions: {step_limit: null}
    cifar10: {kind: linear_probe, step_limit: 80, untrained: false}
  recipes:
    published: {<<: *tuned, train.steps: 4800, optimizer.schedule.warmup_steps: 240}
    fast: {preset: fast, evaluate.cifar10.untrained: true}
    blind: {preset: fast, model.backbone.name: blind}

candidates:
  validations: 6
  evaluate:
    captions: {step_limit: null}
    cifar10: {kind: linear_probe, step_limit: 80, untrained: false, split: val}
  recipes:
    2 captions: &candidate
      optimizer.lookahead.enabled: false
      optimizer.weight_decay: 0.1
      images.start_resolution: 32
      train.steps: 2200
      train.captions_per_image: 2
      train.token_term: 1.0
    muon, no jitter: &muon
      <<: *candidate
      optimizer.name: muon
      optimizer.muon_max_side: 192
      images.train_transforms: [random_resized_crop, horizontal_flip, normalize]
      images.min_crop_area: 0.6
    higher rates, no dropout: &higher
      <<: *muon
      train.steps: 1500
      model.head.dropout: 0.0
      optimizer.lr: 0.004
      optimizer.backbone_lr: 0.003
      optimizer.schedule: {name: linear, warmup_steps: 50}
      images.rise_share: 0.85
    batch 64: {<<: *higher, train.batch_size: 64, train.steps: 850}
