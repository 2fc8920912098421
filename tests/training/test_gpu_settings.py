"""What makes a GPU fast or exact, as far as a CPU can show it."""

import io
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image

from capsight.config.sections.images import ImagesConfig
from capsight.config.sections.tasks import DetectionTask
from capsight.data.transforms.augmentation import AugmentedImage, Pixels, augment
from capsight.data.transforms.device_decoding import EncodedPixels, leave_encoded
from capsight.errors import CapsightError
from capsight.evaluation.tasks import recipes
from capsight.models import hardware as choosing
from capsight.models.cuda_settings import Kernels
from capsight.models.detector import Detector
from capsight.models.hardware import choose_hardware, has_kernels
from capsight.training.execution import executing
from capsight.training.loading.batches import TrainingBatches
from capsight.training.utilization import training_flops
from support import evaluated, tiny_config

CPU = torch.device("cpu")


def loss_and_gradients(corpus, *settings):
    config = tiny_config(*settings)
    bundle = corpus.bundle(config)
    source = TrainingBatches(bundle, corpus.stream(config), config.train)
    ((pixels, targets, _),) = source(0)
    loss = sum(bundle.network(source.on_device(pixels, CPU), targets).values()) / targets.terms
    loss.backward()
    return loss, {name: value.grad for name, value in bundle.network.named_parameters()}


@pytest.mark.parametrize(
    "change", [{"train.compile": "all"}, {"train.loss_chunk_size": 7}], ids=str
)
@pytest.mark.parametrize(
    "settings",
    [
        {"model.label_smoothing": 0.1},
        {"train": {"captions_per_image": "all", "token_term": 0.5, "parallel_share": 0.3}},
        {"model.objective": "masked_lm", "train.length_bucketing": {"enabled": True, "batches": 2}},
        {"model.objective": "contrastive_captioning"},
    ],
    ids=["bicaptioning", "shared images", "masked_lm", "contrastive_captioning"],
)
def test_filler_rows_and_chunks_change_no_loss_and_no_gradient(corpus, settings, change):
    plain, changed = (loss_and_gradients(corpus, settings, item) for item in ({}, change))
    torch.testing.assert_close(changed, plain)


def test_a_compiled_head_has_no_graph_break_and_one_graph_for_each_bucket(corpus):
    config, counters = tiny_config({"train.compile": "all"}), torch._dynamo.utils.counters
    source, shapes = (
        TrainingBatches(corpus.bundle(config), corpus.stream(config), config.train),
        Counter(),
    )
    for step in range(12):
        targets = source(step)[0].targets
        shapes[targets.inputs.shape, targets.layout.images.is_real.shape] += 1
    assert len({source(step)[0].targets.terms for step in range(12)}) > 6 > 3 >= len(shapes)
    torch.compiler.reset()
    counters.clear()
    with torch.compiler.set_stance(force_backend="eager"):
        corpus.train({"train.compile": "all", "train.steps": 12, "runtime.validate_every": 6})
    assert (dict(counters["graph_break"]), counters["stats"]["unique_graphs"]) == (
        {},
        1 + len(shapes),
    )


def test_cuda_graphs_refuse_gradient_accumulation(corpus):
    settings = {"train": {"compile": "all", "cuda_graphs": True, "micro_batch_size": 4}}
    with pytest.raises(CapsightError, match=r"Raise train.micro_batch_size to 8"):
        corpus.train(settings)


def encoded(kind, number):
    coarse = np.random.default_rng(number).integers(256, size=(6, 8, 3), dtype=np.uint8)
    image, exif, file = Image.fromarray(coarse).resize((320, 241), 3), Image.Exif(), io.BytesIO()
    exif[0x0112] = 6 if kind == "turned" else 1
    image = image.convert({"grey": "L", "cmyk": "CMYK"}.get(kind, "RGB"))
    image.save(
        file, "PNG" if kind == "png" else "JPEG", exif=exif, progressive=kind == "progressive"
    )
    return file.getvalue()


@pytest.mark.parametrize("decoder_fails", [False, True])
def test_decoding_on_the_device_gives_the_workers_view(monkeypatch, decoder_fails):
    kinds = ["plain", "png", "grey", "cmyk", "progressive", "turned", *["plain"] * 6]
    config, files = ImagesConfig(resolution=96), [encoded(k, n) for n, k in enumerate(kinds)]
    expected, views, after = [], [], []
    for number, file in enumerate(files):
        theirs, ours = np.random.default_rng(number), np.random.default_rng(number)
        expected.append(augment(file, config, theirs))
        views.append(leave_encoded(file, config, ours) or augment(file, config, ours))
        after.append(ours.random() == theirs.random())  # The caption is drawn next.
    by_worker = [
        kind for kind, view in zip(kinds, views, strict=True) if isinstance(view, AugmentedImage)
    ]
    assert (by_worker, all(after)) == (["png", "cmyk", "turned"], True)
    assert {view.mirrored for view in views} == {False, True}
    if decoder_fails:
        monkeypatch.setattr("torchvision.io.decode_jpeg", lambda *_: torch.empty(-1))
    found, wanted = EncodedPixels.of(views, 96).decoded(CPU), Pixels.of(expected)
    assert found.jitters == wanted.jitters
    assert (found.values - wanted.values).abs().mean(dim=(1, 2, 3)).max() < 1.5


def test_under_bf16_anchors_and_boxes_stay_in_fp32(corpus):
    task = DetectionTask(data="-", shorter_side=400, longest_side=600, channels=8)
    detector, seen = Detector(corpus.bundle().network.backbone, 3, task, False).eval(), []
    detector.rcnn.rpn.anchor_generator.register_forward_hook(lambda *item: seen.append(item[2][0]))
    with torch.no_grad():
        for precision in ("fp32", "bf16"):
            with choose_hardware("cpu", precision).autocast():
                boxes = detector.detect(torch.rand(3, 40, 60))["boxes"]
    torch.testing.assert_close(*seen, rtol=0, atol=0)
    assert boxes.dtype == torch.float
    assert (boxes != boxes.bfloat16()).float().mean() > 0.5


def test_a_tasks_precision_reaches_its_training(corpus, tmp_path, monkeypatch):
    plain, seen = recipes.train, []
    monkeypatch.setattr(
        recipes, "train", lambda *item: seen.append(item[2].precision) or plain(*item)
    )
    task = {"kind": "finetune", "data": corpus.folder / "classes", "epochs": 0.1, "batch_size": 4}
    evaluated(corpus.bundle(), task | {"precision": "bf16", "split": "val"}, tmp_path)
    assert seen == ["bf16"]


@pytest.mark.parametrize(("precision", "tf32"), [("fp32", False), ("tf32", True), ("bf16", True)])
def test_fp32_is_not_tf32_and_the_callers_settings_come_back(corpus, precision, tf32):
    before, hardware = Kernels.current(), choosing.Hardware(CPU, precision)
    with executing(corpus.bundle().network, tiny_config().train, hardware):
        assert Kernels.current() == (tf32, tf32, False)
    assert Kernels.current() == before == (False, True, True)


def test_a_check_that_trains_keeps_the_run_deterministic(corpus):
    def flags():
        cudnn = torch.backends.cudnn
        return cudnn.deterministic, cudnn.benchmark, torch.are_deterministic_algorithms_enabled()

    hardware, exact = choose_hardware("cpu", "fp32"), (True, False, True)
    with executing(
        corpus.bundle().network, tiny_config({"train.deterministic": True}).train, hardware
    ):
        with executing(corpus.bundle().network, tiny_config().train, hardware):
            assert flags() == exact
        assert flags() == exact
    assert flags() == (False, False, False)


def test_a_gpu_that_torch_has_no_kernels_for_is_not_chosen(monkeypatch, capsys):
    built = ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_100", "sm_120"]
    fits = [has_kernels(item, built) for item in ((7, 0), (7, 5), (8, 9), (9, 0), (11, 0), (12, 1))]
    assert fits == [False, True, True, True, False, True]
    assert has_kernels((11, 0), ["compute_90"])
    answers = {"is_available": True, "get_device_capability": (7, 0), "get_arch_list": built}
    for name, answer in (answers | {"get_device_name": "Tesla V100"}).items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    assert choose_hardware().device == CPU
    assert "no kernels for the Tesla V100 (compute capability 7.0)" in capsys.readouterr().err
    with pytest.raises(CapsightError, match="no kernels for the Tesla V100"):
        choose_hardware("cuda")


def test_flops_are_three_times_those_published_for_a_forward_pass():
    from capsight.config.loading import config_from_presets
    from capsight.inference.bundle import Bundle
    from capsight.models.family import Annotation

    config = config_from_presets(
        [], {"model": {"objective": "classification", "backbone.name": "resnet18"}}
    )
    network = Bundle.blank(config, 1000).network
    targets, hardware = (
        network.objective.targets([[Annotation([], [1], [0])]] * 2),
        choose_hardware("cpu", "fp32"),
    )
    flops = training_flops(network, torch.zeros(2, 3, 224, 224), targets, hardware)
    assert flops / 2 == pytest.approx(3 * 2 * 1.814e9, rel=1e-3)  # torchvision's count.
    assert network.backbone.state_dict()["bn1.num_batches_tracked"] == 0
