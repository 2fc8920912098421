"""Verdicts in a run, and the gates that rest on them, on a real store."""

from dataclasses import replace

import pytest
from mlflow import MlflowClient

import capsight
from capsight.api.retraining import (
    begin_retraining,
    champion_as_start,
    end_retraining,
    has_new_files,
)
from capsight.config.loading import config_from_presets, load_config, resolve
from capsight.data.shards import Shards
from capsight.evaluation.scoring import SAMPLES, ImageScores
from capsight.pipeline.paths import WorkspacePaths
from capsight.utils.files import read_json
from pictures import EDITS, catalogue_row, picture, write_catalogue
from support import TINY, edit_params, run_stages

pytestmark = pytest.mark.pipeline
SETTINGS = {key: value for key, value in TINY.items() if not key.startswith(("generate", "data"))}
SETTINGS |= {"generate": {}, "data.path": "../data/table.csv", "evaluate.shapes": None}
SETTINGS |= {"vocabulary.pieces": 60, "train.steps": 2, "runtime.workers": 0}
ALL_STAGES = ("prepare", "vocabulary", "tokenize", "pretrain", "evaluate captions", "register")


def rows(is_held_out, price=1):
    return [
        catalogue_row(
            n, id=f"p{n}", kind="ab"[n % 2], price=price, split="val" if is_held_out(n) else "train"
        )
        for n in range(60)
    ]


@pytest.fixture
def shop(tmp_path):
    write_catalogue(tmp_path / "data", rows(lambda n: n < 24))
    said = []
    workspace = capsight.Workspace.create(tmp_path / "shop", overrides=SETTINGS, report=said.append)
    workspace.said = said
    return workspace


def failed(promotion):
    return [gate["gate"].rpartition("/")[2] for gate in promotion.gates if not gate["passed"]]


def test_small_losses_do_not_add_up_and_a_slice_may_not_be_given_up(shop):
    def scoring(seed, score_of):
        edit_params(shop.root, {"train.seed": seed})
        run_stages(shop.root, "pretrain", "evaluate captions")
        samples = ImageScores.load(file := shop.root / "artifacts/evaluation/captions" / SAMPLES)
        replace(samples, scores=[score_of(int(name[:-4])) for name in samples.images]).save(file)
        run_stages(shop.root, "register")
        return shop.promote()

    run_stages(shop.root, *ALL_STAGES[:3])
    assert [failed(scoring(n, lambda _, n=n: 1 - 0.015 * n)) for n in range(3)] == [
        [],
        [],
        ["cider_d_best", "cider_d_best_slices"],
    ]
    (_, in_the_run) = read_json(shop.root / "artifacts/registered.json")["verdicts"]
    assert (in_the_run["against"], in_the_run["difference"]) == (
        "the champion, models:/capsight/2",
        pytest.approx(-0.015),
    )
    lopsided = scoring(3, lambda n: 0.9 if n % 2 else 3.0)
    assert (failed(lopsided)[0], lopsided.verdicts[0]["outcome"]) == ("cider_d_slices", "better")
    assert "kind = b" in lopsided.gates[2]["finding"]
    (compared,) = shop.compare("models:/capsight/1", "models:/capsight/3").verdicts
    assert (compared["outcome"], compared["difference"]) == ("worse", pytest.approx(-0.03))
    assert shop.promote("models:/capsight/3", force_reason="it is smaller").decision == "forced"
    assert failed(scoring(4, lambda _: 0.96)) == []


def test_a_champion_is_not_scored_on_images_that_trained_it(shop, tmp_path):
    run_stages(shop.root, *ALL_STAGES)
    assert shop.promote().decision == "promoted"
    write_catalogue(tmp_path / "data", rows(lambda n: 10 <= n < 40))
    edit_params(shop.root, {"promotion.gates": {"eval/captions/bleu1": {"tolerance": 1}}})
    run_stages(shop.root, *ALL_STAGES)
    (verdict,) = (promotion := shop.promote(dry_run=True)).verdicts
    assert (verdict["images"], verdict["trained_on"]) == (14, 16)
    (finding,) = (gate["finding"] for gate in promotion.gates if gate["gate"].endswith("bleu1"))
    write_catalogue(tmp_path / "data", rows(lambda n: 10 <= n < 24))
    run_stages(shop.root, "prepare")
    unseen = [
        scores["captions"]["bleu1"]
        for scores in shop.evaluate("models:/capsight/2", "models:/capsight/1").values()
    ]
    assert finding.startswith("{:.6g} against the champion's {:.6g}".format(*unseen))


def test_under_dvc_a_price_trains_nothing_corrections_count_and_splits_stay(shop, tmp_path):
    def run():
        shop.said.clear()
        result = shop.run()
        return result, {
            line.split("'")[1] for line in shop.said if line.startswith("Running stage")
        }

    def splits():
        shards = {
            name: Shards(shop.root / "artifacts/prepared", name)
            for name in ("train", "val", "test")
        }
        return {of.value(row, "key"): name for name, of in shards.items() for row in range(len(of))}

    verdict = run()[0].as_json()["verdict"]
    assert (verdict["split"], verdict["metric"], verdict["images"]) == ("test", "cider_d", 24)
    assert verdict["low"] <= verdict["difference"] <= verdict["high"]
    write_catalogue(tmp_path / "data", table := rows(lambda n: n < 24, price=2))
    result, ran = run()
    assert (result.version, ran) == (1, {"prepare", "register"})
    sent = {file.path for file in MlflowClient(result.store).list_artifacts(result.run_id, "data")}
    assert ("data/audit.json" in sent, "data/records.parquet" in sent) == (True, False)

    before = splits()
    table += [
        catalogue_row(100 + n, id=f"c{n}", picture=EDITS["halved"](picture(n)), split="train")
        for n in range(24, 60)
    ]
    write_catalogue(tmp_path / "data", table)
    (shop.root / "corrections.csv").write_text("id,action,value\np0,drop,\n")
    result, _ = run()
    del before["0.jpg"]
    assert (before.items() <= splits().items(), "0.jpg" in splits()) == (True, False)
    shop.lineage(result.model, out=tmp_path / "lineage")
    applied = (tmp_path / "lineage/corrections.csv").read_text()
    assert ("p0,drop" in applied, ".jpg,split," in applied) == (True, True)


def test_retraining_notices_corrections_and_keeps_the_way_of_splitting(shop):
    run_stages(shop.root, *ALL_STAGES)
    shop.promote()
    paths = WorkspacePaths(shop.root)
    begin_retraining(paths, config := load_config(paths.params))
    end_retraining(paths)
    assert not has_new_files(paths, config)
    (shop.root / "corrections.csv").write_text("id,action,value\np0,drop,\n")
    assert has_new_files(paths, config)
    published = config_from_presets(["search_small"])
    assert resolve(published, champion_as_start(paths, published, {})).finds_similar
