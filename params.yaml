# This workspace's settings. Most runs change only these, here or with `capsight run --set`:
#
#   data.path                        your dataset
#   train.steps, or train.epochs     how long to train
#   train.batch_size                 images per update
#   optimizer.lr, backbone_lr        learning rates
#   model.backbone.name              the image encoder
#   images.resolution                image size
#   runtime.devices                  how many GPUs
#
# DVC tracks and overrides only the keys that are written here, so keep them all.
# A {...} on one line holds rarely used settings at their defaults.

# Where your dataset is, and how to read it.
data:
  path: data/scenes/captioned   # a folder, a file or a URL
  validation_share: 0.1         # share held out, if the data has no validation split
  shrink_to: null               # store images with at most this shorter side; faster to load

  # Only if `capsight inspect` reads it wrongly
  format: auto                  # auto, or a format's name; see `capsight inspect`
  files: null                   # read only these files in it, such as part-{000..099}.tar
  images: null                  # the images' folder, if it is not beside the captions
  encoding: null                # text encoding, such as cp1251; null: detect it
  image_column: null            # a table's column of images; null: detect it
  caption_column: null          # its column of captions
  label_column: null            # its column of labels
  split_column: null            # its column of train, val and test
  sheet: null                   # the workbook's sheet to read

  # Unusable images
  max_skipped_share: 0.05       # fail if a larger share of the images is unusable
  skip_unreachable: false       # skip images whose server stays down

  # Special data
  labels: false                 # also read COCO's instances*.json
  classes: null                 # SequenceFiles only: drop labels above this
  code_captions: false          # accept captions that look like ids, numbers or file names
  pixels: {low: null, high: null, bands: null, no_data: null}

# How long to train, and in what batches.
train:
  steps: 1000                   # optimiser updates; null to count in epochs
  epochs: null                  # passes over the data, instead of steps
  batch_size: 32                # images per update, over all devices
  seed: 0                       # random seed

  # Memory and speed
  micro_batch_size: 32          # images per forward pass, or auto; a larger batch uses gradient accumulation
  precision: auto               # auto, fp32, tf32, bf16 or fp16
  recompute: false              # activation checkpointing: less memory, slower
  loss_chunk_size: null         # compute the loss this many tokens at a time; less memory
  compile: false                # torch.compile: true for the backbone, all to add the head
  cuda_graphs: false            # replay the compiled model as CUDA graphs
  cudnn_benchmark: true         # let cuDNN time its kernels and pick the fastest

  # Which weights are kept
  checks:                       # evaluation during training, and early stopping
    every: 2000                 # steps between checks
    every_epochs: null          # the same in epochs
    patience: null              # stop after so many checks without a new best
    tasks: {}                   # tasks as in evaluate, scored on their validation split
    keep_best: null             # {metric, better}: keep the best weights; null: the last
  interpolation: []             # WiSE-FT: mixes of starting and trained weights to try
  checkpoint_every: null        # also register a model version every so many steps
  keep_optimizer: false         # store the optimiser state in the bundle

  # Captions and the order of the data
  captions_per_image: 1         # captions per image in each step, or all
  single_caption: false         # always use the same caption for an image
  token_term: 0.0               # weight of an extra bag-of-tokens loss (SuperClass)
  parallel_share: 0.0           # share of captions predicted from masks alone (CapPa)
  percentage: 100.0             # train on this percentage of the images
  pooling: {enabled: false, batches: 1000}
  streaming: {enabled: false, lanes: 1, window: 32}

  # GPUs
  deterministic: false          # deterministic GPU kernels, to resume bit for bit
  cudnn_deterministic: false    # the same for convolutions and attention only
  sync_batch_norm: false        # synchronise batch norm across devices

# Learning rates, weight decay and the schedule.
optimizer:
  name: adamw                   # sgd, adamw or muon
  lr: 0.008                     # learning rate of everything but the backbone
  backbone_lr: 0.004            # learning rate of the backbone; null: lr
  weight_decay: 0.05            # weight decay
  schedule:                     # the learning-rate schedule
    name: cosine                # cosine, linear, multistep or none
    warmup_steps: 50            # steps of linear warm-up
    warmup_epochs: null         # the same in epochs
    max_lr: null                # warm up from lr to this, instead of from 0 to lr
    milestones: []              # multistep: steps at which the rate drops
    drop_epochs: []             # the same in epochs
    drop_every_epochs: null     # or drop it at this interval
    gamma: 0.1                  # factor of each drop

  # Less common
  transformer_lr: null          # replaces backbone_lr for a backbone without batch norm
  clip_norm: 10.0               # gradient clipping, by norm; null: none
  average_decay: null           # decay of an EMA of the weights, which becomes the model
  no_decay: .*textual.(embedding|transformer).*(norm.*|bias) # regex of parameter names without decay
  double_rate: ''               # regex of parameter names with twice the rate
  momentum: 0.9                 # SGD's momentum, and AdamW's beta1
  beta2: 0.95                   # AdamW only
  nesterov: false               # SGD only
  dampening: 0.0                # SGD only
  muon_max_side: null           # Muon only: larger matrices use AdamW
  lookahead:                    # Lookahead (Zhang et al., 2019)
    enabled: true               # use the Lookahead optimiser
    alpha: 0.5                  # how far the slow weights move to the fast ones
    steps: 5                    # steps between those moves

# What is trained: the objective, the backbone and its head.
model:
  objective: bicaptioning       # bicaptioning, captioning, contrastive, masked_lm, classification, ...
  backbone:                     # the image encoder
    name: narrow_resnet8        # a torchvision CNN, timm/NAME, or OWNER/MODEL on Hugging Face
    pretrained: false           # start from published weights
    frozen: false               # train none of it, and freeze its batch norm
    trained_blocks: null        # train only its last so many blocks
    lora_rank: null             # train LoRA adapters of this rank instead
    revision: null              # commit of the weights on the Hugging Face Hub
    folder: null                # load the weights from this folder instead
    sha256: null                # digest of that folder
    depth: null                 # layers of cifar_resnet or imagenet_resnet
    shortcut: null              # their shortcut type: A, B or C
  head:                         # the text transformer
    layers: 1                   # transformer layers
    width: 64                   # hidden size
    heads: 8                    # attention heads; must divide the width
    feedforward: 128            # size of the feed-forward layer
    norm: post                  # layer norm after (post) or before (pre) each block
    dropout: 0.0                # dropout probability
    init_std: 0.125             # of the initial weights; about 1 / sqrt(width)
    grid: null                  # pool the feature map to this many cells a side; null: keep it
  label_smoothing: 0.0          # applies in training only

  # Other objectives
  contrastive:                  # for the contrastive objectives
    loss: softmax               # softmax (CLIP) or sigmoid (SigLIP)
    weight: 1.0                 # weight of this loss beside the captioning loss
    width: 512                  # embedding size; a published pair keeps its own
    hidden: 0                   # width of an MLP beside each projection; 0: none
    dropout: 0.0                # dropout in the projections
    temperature: 0.07           # initial temperature; a published pair keeps its own
    text_tower: {name: own, frozen: false, trained_blocks: null, lora_rank: null, revision: null, folder: null, sha256: null}
  masking: {proportion: 0.15, mask_probability: 0.85, replace_probability: 0.1}
  classifier: {hidden: 0, dropout: 0.0}

# Image size, augmentation and preprocessing.
images:
  resolution: 48                # side of the square that the backbone sees, in pixels
  train_transforms: [global_resize, horizontal_flip, normalize] # augmentation, in order
  eval_transforms: [smallest_resize, center_crop, normalize] # preprocessing for evaluation and inference
  min_crop_area: 0.2            # smallest share of the image in random_resized_crop

  # Less common
  resize_to: null               # shorter side after smallest_resize; null: resolution
  crop_padding: 4               # pixels that padded_crop adds on each side
  statistics: imagenet          # mean and std for normalize: imagenet, bgr_128 or per_pixel
  start_resolution: null        # progressive resizing: start training at this size
  rise_share: 0.75              # share of the steps over which the size rises
  decode_on_device: false       # decode and crop training JPEGs on the GPU

# The tasks that score the model. Each is a DVC stage of its own.
evaluate:
  captions:
    kind: captions              # loss, CIDEr-D, BLEU, ROUGE-L
    data: artifacts/prepared    # the dataset; artifacts/prepared is the training data
    reading: null               # how to read it, with the keys of the section data
    split: null                 # val or test; null: val for captions, test for labels
    step_limit: null            # use at most this many times 64 images of each split
    general_knowledge: false    # promotion checks that adapting did not forget this task
    max_forgetting: 0.02        # how far its main metric may then fall
    decoding: {name: beam_search, beam_size: 5, nucleus_size: 0.9, seed: 0, max_steps: null, prompt: ''}
  shapes:
    kind: linear_probe
    data: data/scenes/labelled  # the dataset; artifacts/prepared is the training data
    reading: null               # how to read it, with the keys of the section data
    split: null                 # val or test; null: val for captions, test for labels
    step_limit: null            # use at most this many times 64 images of each split
    general_knowledge: false    # promotion checks that adapting did not forget this task
    max_forgetting: 0.02        # how far its main metric may then fall
    resolution: null            # image size; null: the model's own
    resize_to: null             # shorter side before the centre crop
    l2_grid: [0.1, 0.01, 0.001, 0.0001, 1e-05, 1e-06] # L2 penalties to try, on a fifth of train
    rates: []                   # if any: use SGD, and try these learning rates
    epochs: 30                  # epochs of SGD
    untrained: true             # also score the untrained backbone

# What `capsight promote` requires of a new champion.
promotion:
  regression: 0.02              # share by which a main metric may trail the champion's
  beat_baseline: true           # a first champion must beat a guess that ignores the image
  gates: {}                     # more limits, as eval/TASK/METRIC: {at_least: 0.5}

# Where the model is registered.
registry:
  name: capsight                # name of the registered model in MLflow
  project: null                 # this project's id; no other project may register under its name

# Where and how a run is carried out. Changing these reruns nothing.
runtime:
  device: auto                  # auto, cpu or cuda
  devices: 1                    # GPUs or CPU processes that share each batch, or all
  workers: null                 # data loader processes; null: by the number of cores
  time_limit_minutes: null      # checkpoint and stop after this long

  # Logging and evaluation
  experiment: capsight          # name of the MLflow experiment
  log_every: 50                 # steps between log entries
  validate_every: 200           # steps between validations
  eval_batch_size: 64           # images per batch in evaluation
  test_batch_size: null         # the same for test splits; null: eval_batch_size
  peak_tflops: null             # one device's peak, for MFU; null: known for common GPUs

  # Disk and memory
  cache: mapped                 # read shards from disk (mapped), or load them all (ram)
  feature_cache_gb: 20.0        # disk for frozen towers' features; 0: no cache
  resume:                       # checkpoints for resuming
    every_seconds: auto         # seconds between checkpoints; auto: so that they cost 1%
    every_steps: null           # also write one every so many steps
    keep: 3                     # how many to keep
    in_background: true         # write from a copy in memory while training goes on
    url: null                   # also upload them to this URL, or to `dvc` (its remote)

  # Clusters
  shard_optimizer: false        # split the optimiser state across devices (ZeRO-1)
  rank_timeout_minutes: 30.0    # how long to wait for a rank that hangs
  ray: {enabled: false, address: null, restarts: 3}
  streaming: {url: null, cache_folder: null, cache_gb: 50.0, stall_seconds: 60.0}

# A model to fine-tune. `capsight init --start-from` fills it in.
start_from: null

# Synthetic data, written to data/scenes. With your own data, leave it {}.
generate:
  scenes:
    train_images: 4000          # captioned training images
    val_images: 300             # captioned validation images
    probe_images: 600           # labelled images in each split of the probe
    resolution: 48              # image size in pixels
    seed: 0                     # random seed

# The tokenizer that is learned from the training captions.
vocabulary:
  pieces: 100                   # vocabulary size, including four special tokens
  pad: false                    # add unused tokens if the captions cannot fill it
  strip_accents: latin          # remove accents from: latin letters, all or none
  reuse: null                   # {path, sha256} of an existing SentencePiece model

# How captions become token ids.
tokenize:
  max_length: 30                # tokens per caption, including start and end
