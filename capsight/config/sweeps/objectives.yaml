# The published ablation of the pretraining task.
presets: [[], captioning, token_classification, masked_lm, multilabel_classification]
