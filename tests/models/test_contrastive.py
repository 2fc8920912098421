import pytest
import torch
from open_clip.loss import ClipLoss, SigLipLoss
from torch.nn.functional import cross_entropy, normalize, softplus

from capsight.models.dual_encoder import losses as contrastive_loss
from capsight.models.dual_encoder.losses import sigmoid_loss, softmax_loss
from capsight.models.family import Annotation
from support import tiny_config


def rows_of(ids, counts):
    random = torch.Generator().manual_seed(0)
    images, texts = (
        normalize(torch.randn(len(item), 8, generator=random)).requires_grad_()
        for item in (counts, ids)
    )
    scale, bias = torch.tensor(12.0, requires_grad=True), torch.tensor(-3.0, requires_grad=True)
    rows = {"images": images * scale, "texts": texts, "bias": bias.expand(len(counts))}
    return rows | {"ids": torch.tensor(ids), "counts": torch.tensor(counts)}, (
        images,
        texts,
        scale,
        bias,
    )


@pytest.mark.parametrize(
    ("ours", "theirs", "inputs"), [(softmax_loss, ClipLoss, 3), (sigmoid_loss, SigLipLoss, 4)]
)
def test_loss_and_gradients_are_open_clips(ours, theirs, inputs):
    rows, leaves = rows_of([9, 3, 5, 1, 7], [1] * 5)
    found, expected = ours(rows), theirs()(*leaves[:inputs])
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(item, leaves[:inputs]) for item in (found, expected))
    )


@pytest.mark.parametrize("block", [1, 2, 1024])
def test_equal_captions_are_positives(block, monkeypatch):
    monkeypatch.setattr(contrastive_loss, "_IMAGES_AT_A_TIME", block)
    rows, _ = rows_of([7, 2, 7, 5, 5, 2], [2, 1, 3])
    positives = torch.tensor([[1, 1, 1, 0, 0, 1], [1, 0, 1, 0, 0, 0], [0, 1, 0, 1, 1, 1.0]])
    logits = rows["images"] @ rows["texts"].T
    both = (
        cross_entropy(value, normalize(right, p=1))
        for value, right in ((logits, positives), (logits.T, positives.T))
    )
    torch.testing.assert_close(softmax_loss(rows), sum(both) / 2)
    torch.testing.assert_close(
        sigmoid_loss(rows), softplus((logits - 3) * (1 - 2 * positives)).sum() / 6
    )


def test_case_spacing_and_a_full_stop_make_no_other_caption(corpus):
    objective = corpus.bundle(tiny_config({"model.objective": "contrastive"})).network.objective
    texts = ["A red  circle .", "a red circle", "a red square"]
    first, same, other = objective.targets(
        [[Annotation([1, 2], [], (), text)] for text in texts]
    ).ids
    assert first == same != other


def test_a_mirrored_image_gets_the_mirrored_text(corpus):
    stream, tokenizer = (
        corpus.stream(tiny_config({"train.captions_per_image": "all"})),
        corpus.bundle().tokenizer,
    )
    examples = [stream.example(position) for position in range(48)]
    assert any(example.view.mirrored and "left" in " ".join(example.texts) for example in examples)
    for example in examples:
        assert [tokenizer.encode(text, 30) for text in example.texts] == example.captions
