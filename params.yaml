# Synthetic data, written to data/scenes. With your own data, leave it {}.
generate:
  scenes:
    train_images: 4000
    val_images: 300
    probe_images: 600           # in each of the probe's two splits
    resolution: 48              # pixels
    seed: 0

data:
  path: data/scenes/captioned   # a folder, a file or a URL
  files: null                   # only these in it: part-{000..099}.tar
  images: null                  # their folder, if it lies elsewhere
  format: auto                  # `capsight inspect` says what auto finds
  encoding: null                # null: detected
  image_column: null            # null: by the usual names
  caption_column: null
  split_column: null
  label_column: null
  sheet: null                   # of a workbook, if several would do
  classes: null                 # SequenceFiles: drop labels above it
  validation_share: 0.1         # if the data gives no split
  max_skipped_share: 0.05       # fail if more images are unusable
  skip_unreachable: false       # count images on hosts that stay down as unusable
  shrink_to: null               # store images with at most this shorter side
  pixels:                       # for more than 8 bits, floats and extra bands
    low: null                   # becomes black; null: from the data
    high: null                  # becomes white; one number, or three
    bands: null                 # for red, green and blue, from 1; null: the first
    no_data: null               # a value that marks missing pixels
  labels: false                 # also read COCO's instances*.json

# A model to fine-tune: see `capsight init --start-from`.
start_from: null

vocabulary:
  pieces: 100                   # its size, four special pieces included
  pad: false                    # fill up with unused pieces if the corpus is too small
  strip_accents: latin          # latin, all or none
  reuse: null                   # {path, sha256} of a ready tokenizer

tokenize:
  max_length: 30                # tokens, start and end included

images:
  resolution: 48                # side of the square that the backbone sees
  start_resolution: null        # in training, it rises from this
  rise_share: 0.75              # of the steps, for that rise
  train_transforms: [global_resize, horizontal_flip, normalize]
  eval_transforms: [smallest_resize, center_crop, normalize]
  min_crop_area: 0.2            # of random_resized_crop
  crop_padding: 4               # of padded_crop
  resize_to: null               # smallest_resize; null: resolution
  statistics: imagenet          # of normalize: imagenet, bgr_128 or per_pixel
  decode_on_device: false       # decode and crop training JPEGs on the GPU

model:
  objective: bicaptioning       # or captioning, contrastive, contrastive_captioning, masked_lm, classification, token_ or multilabel_classification
  label_smoothing: 0.0          # in training only
  backbone:
    name: narrow_resnet8        # a torchvision CNN, timm/NAME, OWNER/MODEL on Hugging Face, or capsight's own
    depth: null                 # of cifar_resnet or imagenet_resnet
    shortcut: null              # of the same: A, B or C
    pretrained: false           # start from the publisher's weights
    frozen: false               # batch norm too
    trained_blocks: null        # train only the last so many
    lora_rank: null             # train LoRA of this rank instead
    revision: null              # of the weights on the hub
    folder: null                # with the weights, in place of the hub
    sha256: null                # of that folder
  head:
    layers: 1
    width: 64
    heads: 8                    # must divide the width
    feedforward: 128
    norm: post                  # post or pre
    dropout: 0.0
    init_std: 0.125             # a narrow head needs about 1 / sqrt(width)
    grid: null                  # average the feature map down to this side; null: as it is
  masking:
    proportion: 0.15            # of tokens, for masked_lm
    mask_probability: 0.85
    replace_probability: 0.1
  classifier:
    hidden: 0                   # width of a dense layer before the output
    dropout: 0.0                # before each of the two
  contrastive:
    loss: softmax               # softmax or sigmoid
    weight: 1.0                 # of that loss, beside captioning's
    width: 512                  # of the embeddings; a pair keeps its own
    hidden: 0                   # width of an MLP beside each projection
    dropout: 0.0                # in the projections
    temperature: 0.07           # at first; a pair keeps its own
    text_tower:
      name: own                 # own, paired (the backbone's), or a Hugging Face sentence encoder
      frozen: false             # batch norm too
      trained_blocks: null      # train only the last so many
      lora_rank: null           # train LoRA of this rank instead
      revision: null            # of the weights on the hub
      folder: null              # with the weights, in place of the hub
      sha256: null              # of that folder

optimizer:
  name: adamw                   # sgd, adamw or muon
  backbone_lr: 0.004            # null: lr
  transformer_lr: null          # in its place, for a backbone with no batch norm
  lr: 0.008                     # for all else
  momentum: 0.9                 # and AdamW's first beta
  dampening: 0.0                # SGD only
  nesterov: false               # SGD only
  beta2: 0.95                   # AdamW only
  muon_max_side: null           # larger matrices go to AdamW
  weight_decay: 0.05
  no_decay: .*textual.(embedding|transformer).*(norm.*|bias) # parameter names
  double_rate: ''               # parameter names
  clip_norm: 10.0               # null turns clipping off
  average_decay: null           # of the weights' EMA, which is the result
  lookahead:
    enabled: true
    alpha: 0.5
    steps: 5
  schedule:
    name: cosine                # cosine, linear, multistep or none
    warmup_steps: 50
    warmup_epochs: null         # in place of warmup_steps
    max_lr: null                # warm up from lr to this, not from 0
    milestones: []              # steps at which multistep drops
    drop_epochs: []             # the same, in epochs
    drop_every_epochs: null
    gamma: 0.1                  # multistep's factor

train:
  steps: 1000                   # optimiser updates
  epochs: null                  # in place of steps
  batch_size: 32                # images per update
  micro_batch_size: 32          # images per forward pass, or auto; a larger batch uses gradient accumulation
  seed: 0
  precision: auto               # auto, fp32, tf32, bf16 or fp16
  deterministic: false          # resume bit for bit on a GPU; slower
  cudnn_deterministic: false
  cudnn_benchmark: true
  sync_batch_norm: false        # over the passes of all ranks
  single_caption: false         # one fixed caption per image
  captions_per_image: 1         # on one pass of the backbone, or all
  token_term: 0.0               # weight of IDF token classification
  parallel_share: 0.0           # of captions, predicted from masks
  percentage: 100.0             # of the training images
  pooling:
    enabled: false              # batch captions of like length together
    batches: 1000               # sorted at a time
  streaming:
    enabled: false              # shuffle shards, then samples within a window
    lanes: 1                    # parts of a batch with their own shards; one a host
    window: 32                  # shards that a lane shuffles together
  recompute: false              # activation checkpointing: slower, in less memory
  loss_chunk_size: null         # tokens whose logits are in memory at once; null: all
  compile: false                # torch.compile: true for the backbone, all for the text head too
  cuda_graphs: false            # replay what is compiled as CUDA graphs
  keep_optimizer: false         # store its state in the bundle
  checkpoint_every: null        # steps; each gets a version
  checks:
    every: 2000                 # steps
    every_epochs: null          # in place of every
    patience: null              # stop after so many checks with no new best
    tasks: {}                   # as in evaluate; scored on val
    keep_best: null             # {metric, better}; null keeps the last weights
  interpolation: []             # WiSE-FT: shares of the way from the starting weights to try

# Each task is a stage of its own.
evaluate:
  captions:
    kind: captions              # loss, CIDEr-D, BLEU, ROUGE-L
    data: artifacts/prepared
    reading: null               # keys as in the section data
    split: null                 # null: val for captions, test for labels
    step_limit: null            # steps of 64 images from each split
    general_knowledge: false    # adapting must not make the model forget it
    max_forgetting: 0.02        # of such a task's main metric, in its own units
    decoding:
      name: beam_search         # or nucleus_sampling
      beam_size: 5
      nucleus_size: 0.9
      seed: 0                   # of the sampling
      max_steps: null           # null: the caption limit
      prompt: ''                # words that every caption begins with
  shapes:
    kind: linear_probe
    data: data/scenes/labelled
    reading: null               # keys as in the section data
    split: null                 # null: val for captions, test for labels
    step_limit: null            # steps of 64 images from each split
    general_knowledge: false    # adapting must not make the model forget it
    max_forgetting: 0.02        # of such a task's main metric, in its own units
    resolution: null            # null: the model's own
    resize_to: null             # the shorter side, before the crop
    l2_grid: [0.1, 0.01, 0.001, 0.0001, 1e-05, 1e-06] # chosen on a fifth of train
    rates: []                   # if any: SGD, on this grid instead
    epochs: 30                  # of SGD
    untrained: true             # also probe the backbone untrained

registry:
  name: capsight                # the registered model

# The gates of `capsight promote`.
promotion:
  regression: 0.02              # share by which each task's main metric may fall behind
  gates: {}                     # eval/TASK/METRIC: {at_least, at_most, tolerance}

# Changing these reruns nothing.
runtime:
  device: auto                  # auto, cpu or cuda
  devices: 1                    # ranks that share each batch, or all
  shard_optimizer: false        # each rank holds a part of its state
  rank_timeout_minutes: 30.0    # for a rank that hangs
  ray:
    enabled: false              # prepare and train on Ray
    address: null               # null: RAY_ADDRESS, or this machine
    restarts: 3                 # after a worker is lost
  workers: null                 # null: from the cores
  resume:
    every_seconds: auto         # between checkpoints; auto: so that they cost 1% of the time
    every_steps: null
    keep: 3                     # the newest so many
    in_background: true         # false: slower, with no copy in memory
    url: null                   # also upload them here, or to `dvc`, for hosts that share no folder
  streaming:
    url: null                   # `dvc` for its remote, or the URL of a copy of artifacts/
    cache_folder: null          # on each host; null: in .capsight/cache
    cache_gb: 50.0              # disk for fetched shards, on each host
    stall_seconds: 60.0         # a fetch that is silent this long is retried
  time_limit_minutes: null      # then training checkpoints and stops
  log_every: 50                 # steps
  peak_tflops: null             # of one device, for MFU; null: known for common GPUs
  validate_every: 200           # steps
  eval_batch_size: 64
  test_batch_size: null         # null: eval_batch_size
  cache: mapped                 # the shards: mapped or ram
  feature_cache_gb: 20.0        # disk for the features of frozen towers; 0: no cache
  experiment: capsight          # in MLflow
