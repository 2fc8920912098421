"""SmolVLM, a published captioner: LoRA on its language model, over frozen image tokens."""
