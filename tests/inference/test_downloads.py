"""`hf:` models, with tiny ones in folders."""

import numpy as np
import pytest
import torch
import transformers as hf

import capsight
from capsight.data.images import open_image
from capsight.errors import CapsightError


@pytest.mark.parametrize("name", ["siglip", "clip"])
@torch.no_grad()
def test_a_pair_scores_as_transformers_does(hub, corpus, name):
    images, labels = list(map(open_image, corpus.val_images()[:3])), ["circle", "ring"]
    prompts = [f"a photo of a {label}." for label in labels]
    padding = "max_length" if name == "siglip" else True
    inputs = hf.AutoTokenizer.from_pretrained(hub / name)(
        prompts, padding=padding, return_tensors="pt"
    )
    inputs |= hf.AutoImageProcessor.from_pretrained(hub / name)(images, return_tensors="pt")
    expected = hf.AutoModel.from_pretrained(hub / name)(**inputs).logits_per_image.softmax(dim=1)
    found = capsight.load(f"hf:{hub / name}").classify_with_scores(images, labels)
    np.testing.assert_allclose([list(scores.values()) for _, scores in found], expected, atol=5e-3)


def test_a_backbone_embeds_and_reads_no_text(hub, corpus):
    model = capsight.load(f"hf:{hub / 'dinov2'}")
    assert model.embed(corpus.val_images()[:2]).shape == (2, 16)
    with pytest.raises(CapsightError, match="is a backbone alone"):
        model.embed_text("a ring")


@pytest.mark.parametrize("address", ["hf:", "hf:siglip", "hf:./nowhere", "hf:a/b/c"])
def test_a_wrong_address_is_explained(address):
    with pytest.raises(CapsightError, match="expected hf:OWNER/NAME"):
        capsight.load(address)
