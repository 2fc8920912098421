# A key that is not here has its default. The manual's page Parameters lists them all.
# Change a value here, or for one run with `capsight run --set KEY=VALUE`.
format_version: 2
data:
  path: data/scenes/captioned   # a folder, a file or a URL
train:
  steps: 1000                   # optimiser updates; null to count in epochs
  batch_size: 32                # images per update, over all devices
optimizer:
  name: adamw                   # sgd, adamw or muon
  backbone_lr: 0.004            # learning rate of the backbone; null: lr
  lr: 0.008                     # learning rate of everything but the backbone
  beta2: 0.95                   # AdamW only
  weight_decay: 0.05            # weight decay
  schedule:                     # the learning-rate schedule
    warmup_steps: 50            # steps of linear warm-up
model:
  objective: bicaptioning       # bicaptioning, captioning, contrastive, masked_lm, classification, ...
  backbone:                     # the image encoder
    name: narrow_resnet8        # a torchvision CNN, timm/NAME, or OWNER/MODEL on Hugging Face
  head:                         # the text transformer
    width: 64                   # hidden size
    heads: 8                    # attention heads; must divide the width
    feedforward: 128            # size of the feed-forward layer
    dropout: 0.0                # dropout probability
    init_std: 0.125             # of the initial weights; about 1 / sqrt(width)
images:
  resolution: 48                # side of the square that the backbone sees, in pixels
  train_transforms: [global_resize, horizontal_flip, normalize] # augmentation, in order
evaluate:
  captions: {kind: captions, data: artifacts/prepared}
  shapes: {kind: linear_probe, data: data/scenes/labelled}
promotion:
  regression: 0.02              # margin to the champion, as a share of its score
registry:
  name: capsight                # name of the registered model in MLflow
runtime:
  devices: 1                    # GPUs or CPU processes that share each batch, or all
  validate_every: 200           # steps between validations
start_from: null
vocabulary:
  pieces: 100                   # vocabulary size, including four special tokens
tokenize: {}
generate:
  scenes:
    seed: 0                     # random seed
