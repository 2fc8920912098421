"""The published captioner, against transformers' own forward pass and generation."""

import re

import pytest
import torch
import transformers as hf

import capsight
from capsight.api.session import Session
from capsight.errors import CapsightError
from capsight.inference.bundle import Bundle
from capsight.models.family import Annotation
from capsight.utils.files import folder_digest
from pictures import picture
from tiny_models import config_for, started, trained

IMAGES = [picture(n).resize((32, 32)) for n in range(3)]
CAPTIONS = [
    ["a red circle", "the small blue ring ."],
    ["a"],
    ["photo of a cross", "left", "a ring"],
]


def config(hub, **overrides):
    found = {"model.settings.instruction": "a photo of", "model.settings.max_tokens": 8}
    return config_for(hub, "smolvlm", overrides=found | overrides, preset="caption_vlm")


def pixels(bundle, images):
    from capsight.data.transforms.preprocessing import stack_pixels

    view = bundle.preprocessing
    return view.normalize(stack_pixels(list(map(view.resize, images))), torch.device("cpu"))


def loss_of(bundle, images, captions, device="cpu"):
    annotations = [[Annotation([], [], [], text) for text in texts] for texts in captions]
    network = bundle.network.eval()
    inputs = pixels(bundle, images).to(device)
    return network(inputs, network.objective.targets(annotations))["caption"]


@pytest.fixture(scope="module")
def tuned(hub, corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    settings = {"train.steps": 12, "optimizer.lr": 0.02, "runtime.validate_every": 6}
    bundle, _, seen = trained(corpus, config(hub, **settings), folder / "cache")
    bundle.save(folder / "model")
    return bundle, folder / "model", seen


def test_packed_captions_have_the_loss_that_transformers_gives_each_alone(hub, corpus):
    whole = hf.AutoModelForImageTextToText.from_pretrained(hub / "smolvlm").eval()
    processor = hf.AutoProcessor.from_pretrained(hub / "smolvlm", do_image_splitting=False)
    chat, expected = "<|im_start|><image>a photo of<end_of_utterance> is", 0.0
    for image, texts in zip(IMAGES, CAPTIONS, strict=True):
        for text in texts:
            inputs = processor(
                text=f"{chat} {text}<end_of_utterance>", images=image, return_tensors="pt"
            )
            labels = inputs["input_ids"].clone()
            labels[:, : -len(text.split()) - 1] = -100
            expected += whole(**inputs, labels=labels).loss.item()
    found = loss_of(started(corpus, config(hub)), IMAGES, CAPTIONS)
    assert found.item() == pytest.approx(expected, rel=1e-5)


def test_training_changes_lora_alone_and_versions_share_the_rest(hub, corpus, tuned, tmp_path):
    (bundle, folder, _), start = tuned, started(corpus, config(hub))
    start.save(tmp_path / "start")
    for tower in ("image_tower", "language_model"):
        assert folder_digest(folder / tower) == folder_digest(tmp_path / "start" / tower)
    assert all(".lora_" in name for name in bundle.progress())
    before, after, stored = (
        loss_of(model, IMAGES, CAPTIONS).item() for model in (start, bundle, Bundle.load(folder))
    )
    assert stored == pytest.approx(after, rel=1e-6)
    assert abs(after - before) > 0.1


def test_the_export_writes_the_same_captions_by_its_own_example(tuned, tmp_path):
    Session(None).export(tuned[1], "hf", tmp_path / "hub")
    example = re.search("```python(.*)```", (tmp_path / "hub/README.md").read_text(), re.S)[1]
    written = []
    for image in IMAGES:
        image.save(tmp_path / "image.png")
        exec(example, names := {"FOLDER": str(tmp_path / "hub"), "IMAGE": tmp_path / "image.png"})
        written.append(names["caption"])
    assert written == capsight.load(tuned[1]).caption(IMAGES)
    assert len(set(written)) > 1


@pytest.mark.parametrize("options", [{}, {"beam_size": 1}, {"nucleus_size": 0.9, "seed": 3}])
def test_a_caption_follows_its_prompt_whatever_its_batch(hub, options):
    model = capsight.load(f"hf:{hub / 'smolvlm'}")
    options = options | {"prompt": "a red", "max_steps": 4}
    together = model.caption(IMAGES, **options)
    assert together == [model.caption([image], **options)[0] for image in IMAGES]
    assert all(text.startswith("a red") and len(text.split()) <= 6 for text in together)


def test_the_log_probability_is_that_of_the_caption(tuned):
    from capsight.config.sections.tasks import DecodingConfig

    bundle, images = tuned[0], pixels(tuned[0], IMAGES[:1])
    with torch.no_grad():
        feature_map = bundle.network.eval().features(images).map
    (caption,) = bundle.family.generate(feature_map, images, DecodingConfig())
    tokens = min(8, len(caption.tokens) + 1)
    mean = loss_of(bundle, IMAGES[:1], [[caption.text]]).item()
    assert caption.log_prob == pytest.approx(-mean * tokens, rel=1e-4)


def test_a_special_token_in_a_caption_stays_text(hub, corpus):
    decoder = started(corpus, config(hub)).network.language_model
    ids = decoder.ids("a <image> <end_of_utterance> ring")
    assert not {decoder.end, *decoder.reserved_ids[1:]} & set(ids)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.settings.instruction": "a <image>"}, "instruction has <image>"),
        ({"model.settings.lora": 4}, "lora_rank"),
        ({"images.resolution": 40}, "multiples of 16. Try 32"),
        ({"model.head.grid": 1}, "Unset it"),
    ],
)
def test_bad_settings_name_their_remedy(hub, corpus, overrides, message):
    with pytest.raises(CapsightError, match=message):
        started(corpus, config(hub, **overrides))


def test_another_backbone_is_refused(hub, corpus):
    with pytest.raises(CapsightError, match="siglip model, which writes no captions"):
        started(corpus, config_for(hub, "siglip", preset="caption_vlm"))


@pytest.mark.gpu
def test_a_gpu_gives_the_cpus_loss_and_captions(tuned):
    on_cpu, on_gpu = (capsight.load(tuned[1], device=device) for device in ("cpu", "cuda"))
    assert on_gpu.caption(IMAGES) == on_cpu.caption(IMAGES)
    bundle = Bundle.load(tuned[1])
    expected = loss_of(bundle, IMAGES, CAPTIONS).item()
    bundle.network.place(torch.device("cuda"))
    loss = loss_of(bundle, IMAGES, CAPTIONS, "cuda")
    loss.backward()
    assert loss.item() == pytest.approx(expected, rel=5e-3)
