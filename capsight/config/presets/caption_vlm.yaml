# Captions: SmolVLM, with LoRA on its language model and its image tokens cached.
images:
  resolution: 512
  train_transforms: [smallest_resize, center_crop, normalize]
model:
  objective: smolvlm
  backbone: {name: HuggingFaceTB/SmolVLM-256M-Instruct, pretrained: true, frozen: true}
  settings:
    instruction: Give a very short caption of this photo.
    lora_rank: 16
optimizer:
  name: adamw
  lr: 0.0005
  beta2: 0.98
  weight_decay: 0.01
  lookahead: {enabled: false}
  schedule: {name: linear, warmup_epochs: 0.1}
train:
  epochs: 1
  batch_size: 8
  micro_batch_size: 8
  captions_per_image: all
  checks:
    every_epochs: 1
    keep_best: {metric: val/loss, better: lower}
runtime:
  eval_batch_size: 8
