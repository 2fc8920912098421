"""A text tower reads text as its publisher trained it to, here and in every export."""

import json
import shutil

import numpy as np
import pytest
import transformers

import capsight
from capsight.api.session import Session
from capsight.errors import CapsightError
from capsight.inference.bundle import Bundle
from capsight.inference.features import text_features
from support import context
from tiny_models import as_sentence_encoder, config_for, started

TYPED = "A Red SQUARE"


def sentence_encoder(corpus, hub, folder, bert=None, general=None, pooling=None):
    encoder = shutil.copytree(hub / "bert", folder / "bert")
    as_sentence_encoder(encoder, {"pooling_mode_mean_tokens": True} | (pooling or {}))
    (encoder / "sentence_bert_config.json").write_text(json.dumps(bert or {}))
    (encoder / "config_sentence_transformers.json").write_text(json.dumps(general or {}))
    place = {"model.contrastive.text_tower.folder": str(encoder)}
    return started(corpus, config_for(hub, "vit", "bert", place))


def exported_tokens(bundle, folder):
    """What the tokenizer makes of TYPED: in a bundle that is loaded again, and in each export."""
    bundle.save(folder / "model")
    Session(None).export(folder / "model", "hf", folder / "hf")
    (tower := Bundle.load(folder / "model").network.towers.text).save_tokenizer(folder / "onnx")
    places = (folder / "hf", folder / "hf/text_tower", folder / "onnx")
    loaded = (
        transformers.AutoTokenizer.from_pretrained(p, trust_remote_code=False) for p in places
    )
    return {" ".join(tokenizer.tokenize(TYPED)) for tokenizer in (tower._tokenizer, *loaded)}


def test_siglip_reads_lower_case(corpus, hub, tmp_path):
    assert exported_tokens(started(corpus, config_for(hub)), tmp_path) == {"a red square"}
    typed, lower, other = capsight.load(tmp_path / "model").embed_text([TYPED, TYPED.lower(), "?"])
    np.testing.assert_allclose(typed, lower, atol=1e-6)
    assert not np.allclose(typed, other, atol=1e-4)


@pytest.mark.parametrize(
    ("bert", "general", "tokens"),
    [
        ({}, {}, "[unk] [unk] [unk]"),
        ({"do_lower_case": True}, {}, "a red square"),
        ({}, {"prompts": {"query": "photo of ", "document": "the "}}, "photo of [unk] [unk] [unk]"),
        (
            {"do_lower_case": True},
            {"prompts": {"query": "photo of ", "any": "The "}, "default_prompt_name": "any"},
            "the a red square",
        ),
    ],
)
def test_a_sentence_encoders_settings(corpus, hub, tmp_path, bert, general, tokens):
    bundle = sentence_encoder(corpus, hub, tmp_path, bert, general)
    assert exported_tokens(bundle, tmp_path) == {tokens}


def test_a_prompt_that_is_left_out_of_the_mean_is_refused(corpus, hub, tmp_path):
    general, pooling = {"prompts": {"query": "a "}}, {"include_prompt": False}
    with pytest.raises(CapsightError, match="leaves out its prompt"):
        sentence_encoder(corpus, hub, tmp_path, None, general, pooling)


def test_features_of_text_as_typed_are_not_taken_from_the_cache(corpus, hub, tmp_path):
    cache, rows = context(tmp_path / "cache").features, []
    for settings in ({}, {"do_lower_case": True}):
        bundle = sentence_encoder(corpus, hub, tmp_path / str(len(rows)), settings)
        rows.append(text_features(cache, bundle.network, [TYPED]).of([TYPED]))
    assert not rows[0].allclose(rows[1])
