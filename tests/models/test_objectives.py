from collections import Counter

import pytest
import torch
from torch import nn

from capsight.config.sections.model import HeadConfig, MaskingConfig
from capsight.config.tokens import END, MASK, START
from capsight.models.classifier.objectives import MultilabelClassification
from capsight.models.family import Annotation
from capsight.models.virtex.attention_maps import attention_maps
from capsight.models.virtex.heads import TextHead
from capsight.models.virtex.masked_lm import corrupt, masked_targets
from capsight.models.virtex.packing import pack
from capsight.models.virtex.transformer import Decoder
from support import loss_on, targets_of, tiny_config


@pytest.mark.parametrize("norm", ["post", "pre"])
@pytest.mark.parametrize("causal", [True, False])
@torch.no_grad()
def test_the_packed_decoder_equals_torchs_padded_one(norm, causal):
    torch.manual_seed(0)
    config = HeadConfig(layers=3, width=24, heads=3, feedforward=40, norm=norm, init_std=0.3)
    ours, pre = Decoder(config).eval(), norm == "pre"
    layer = nn.TransformerDecoderLayer(
        24, 3, 40, activation="gelu", batch_first=True, norm_first=pre
    )
    plain = nn.TransformerDecoder(layer, 3, nn.LayerNorm(24) if pre else None).eval()
    plain.load_state_dict(ours.state_dict())
    layout, text, image = pack([5, 2, 4], causal), torch.randn(3, 5, 24), torch.randn(3, 6, 24)
    future = torch.ones(5, 5, dtype=torch.bool).triu(1) if causal else None
    is_real = layout.captions.is_real
    expected = plain(text, image, future, tgt_key_padding_mask=~is_real)[is_real]
    torch.testing.assert_close(ours(text[is_real], layout, ours.memorize(image)), expected)


@torch.no_grad()
def test_attention_maps_equal_torchs_weights():
    torch.manual_seed(0)
    head = TextHead(HeadConfig(width=16, heads=2, feedforward=8, init_std=0.5), 4, 9, 9).eval()
    ours, plain, queries = (
        head.transformer.layers[0].multihead_attn,
        nn.MultiheadAttention(16, 2),
        [],
    )
    plain.load_state_dict(ours.state_dict())
    ours.register_forward_pre_hook(lambda _, inputs: queries.append(inputs[0]))
    feature_map = torch.randn(4, 2, 3)
    maps = attention_maps(head, feature_map, [5, 6, 7])
    image = head.visual_projection(feature_map.flatten(1).T)
    torch.testing.assert_close(maps, plain(queries[0], image, image)[1][:3].view(3, 2, 3))


@pytest.mark.parametrize(("inner", "picks"), [(0, 0), (1, 1), (6, 1), (7, 2), (20, 3), (21, 4)])
def test_masking_picks_its_share_of_the_inner_tokens(inner, picks):
    for seed in range(30):
        shown = corrupt([START, *[9] * inner, END], MaskingConfig(), 50, [seed])
        assert len(shown) == picks
        assert all(1 <= position <= inner for position in shown)
        assert picks != 1 or list(shown.values()) == [MASK]


def test_picks_are_masked_replaced_or_kept_in_the_published_shares():
    caption, config = [START, *[9] * 26, END], MaskingConfig()
    shown = [t for seed in range(1000) for t in corrupt(caption, config, 999, [seed]).values()]
    counts = Counter(shown)
    assert min(counts) == MASK
    assert counts[MASK] / len(shown) == pytest.approx(0.85, abs=0.02)
    assert counts[9] / len(shown) == pytest.approx(0.05, abs=0.012)


def test_replaced_tokens_are_scored_too():
    targets = masked_targets([[START, 7, END], [START, 5, 6, 8, END]], [{1: MASK}, {1: 40, 3: 8}])
    assert targets.inputs.tolist() == [START, MASK, END, START, 40, 6, 8, END]
    assert (targets.scored.tolist(), targets.labels.tolist()) == ([1, 4, 6], [7, 5, 8])


def test_an_image_with_no_label_is_left_out(corpus):
    architecture = corpus.bundle().network.architecture

    def class_targets(labels):
        notes = [[Annotation([], label, [0])] for label in labels]
        return MultilabelClassification(architecture).targets(notes)

    targets = class_targets([[0], [4, 2, 4], []])
    assert (targets.terms, targets.images.tolist(), targets.weights.tolist()) == (
        1,
        [1, 1],
        [0.5, 0.5],
    )
    assert class_targets([[], []]).terms == 0


@pytest.mark.parametrize("objective", ["captioning", "masked_lm", "token_classification"])
@torch.no_grad()
def test_label_smoothing_mixes_in_the_uniform_loss_in_training_only(corpus, objective):
    settings = {"model.objective": objective, "model.label_smoothing": 0.2}
    network, feature_map = corpus.bundle(tiny_config(settings)).network, torch.randn(1, 64, 3, 3)
    caption, seen = [START, 8, END], []
    network.textual.output.register_forward_hook(lambda *call: seen.append(call[2]))
    evaluated = loss_on(network.eval(), feature_map, [caption])
    losses, labels = -seen[0].log_softmax(1), targets_of(network, [caption]).labels
    plain, uniform = losses.gather(1, labels.view(-1, 1)).sum(), losses.mean(1).sum()
    trained = loss_on(network.train(), feature_map, [caption])
    torch.testing.assert_close((trained, evaluated), (0.8 * plain + 0.2 * uniform, plain))
