"""The tuned model as a folder that transformers loads, with its LoRA merged."""

import copy
from pathlib import Path
from typing import Any, cast

import torch

from capsight.config.sections.tasks import DecodingConfig
from capsight.models.adaptation import merge_lora
from capsight.models.network import Network
from capsight.models.published import transformers_models
from capsight.models.smolvlm.decoder import ChatDecoder
from capsight.models.smolvlm.published import WHOLE

_USAGE = """\
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

model = AutoModelForImageTextToText.from_pretrained(FOLDER)
processor = AutoProcessor.from_pretrained(FOLDER)
chat = {chat}
inputs = processor(text=chat, images=Image.open(IMAGE).convert("RGB"), return_tensors="pt")
written = model.generate(**inputs)[0, inputs["input_ids"].shape[1] :]
caption = processor.decode(written, skip_special_tokens=True).strip()"""


def write_for_hub(network: Network, folder: Path) -> str:
    """Returns an example of its use."""
    images, decoder = network.backbone.library_module, cast(ChatDecoder, network.language_model)
    merge_lora(language := copy.deepcopy(decoder.model))
    config: Any = copy.deepcopy(images.config)
    config.text_config = language.config
    config.tie_word_embeddings = language.config.tie_word_embeddings
    with transformers_models.library() as transformers, torch.device("meta"):
        whole = getattr(transformers, WHOLE)(config)
    whole.model.vision_model, whole.model.connector = images.vision_model, images.connector
    whole.model.text_model, whole.lm_head = language.model, language.lm_head
    whole.generation_config.update(
        num_beams=DecodingConfig().beam_size,
        length_penalty=0.0,
        max_new_tokens=decoder.settings.max_tokens,
        min_new_tokens=1,
        eos_token_id=decoder.end,
        pad_token_id=decoder.end,
        suppress_tokens=decoder.reserved_ids,
    )
    transformers_models.save(folder, whole)

    processor, side = copy.deepcopy(decoder.processor), network.architecture.image_size
    processor.image_processor.max_image_size = {"longest_edge": side}
    processor.image_seq_len = network.backbone.measure(side).map[0, 0].numel()
    transformers_models.save(folder, processor)
    # With no backtick in it, an instruction cannot end the example's block of code.
    return _USAGE.format(chat=ascii(decoder.chat).replace("`", "\\x60"))
