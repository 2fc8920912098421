import os
import pickle

import pytest
import torch

from capsight.inference import feature_cache
from capsight.inference.feature_cache import FeatureCache

WIDTH = 1000


@pytest.fixture(autouse=True)
def a_chunk_for_each_batch(monkeypatch):
    monkeypatch.setattr(feature_cache, "_SECONDS_FOR_A_CHUNK", 0)


def fill(folder, name, keys, gigabytes=1.0, stop_at=None):
    """The keys that had to be computed. Each row holds its key."""
    computed = []

    def compute(places):
        for place in places:
            if keys[place] == stop_at:
                raise KeyboardInterrupt
            computed.append(keys[place])
            yield [place], [torch.full((1, WIDTH), float(keys[place]))]

    (table,) = FeatureCache([folder], gigabytes, print).filled([name], keys, compute, "images")
    for item in (table, pickle.loads(pickle.dumps(table))):
        assert item.rows(keys)[:, -1].tolist() == keys
    return computed


def test_a_stopped_pass_goes_on_and_equal_images_count_once(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        fill(tmp_path, "a", [5, 6, 7, 8], stop_at=7)
    assert fill(tmp_path, "a", [8, 5, 8, 7, 6]) == [8, 7]
    assert fill(tmp_path, "other weights", [5]) == [5]


@pytest.mark.parametrize(
    "damage", [lambda item: item[:-4], lambda item: bytes(len(item)), lambda _: b""]
)
def test_a_damaged_chunk_is_computed_again(damage, tmp_path):
    fill(tmp_path, "a", [1, 2, 3])
    chunk = next(tmp_path.rglob("*.safetensors"))
    chunk.write_bytes(damage(chunk.read_bytes()))
    assert len(fill(tmp_path, "a", [1, 2, 3])) == 1


def test_it_stays_within_its_bound_by_dropping_what_was_used_longest_ago(tmp_path):
    room = 4.5 * 4 * WIDTH / 1e9
    fill(tmp_path, "a", [1, 2], room)
    fill(tmp_path, "b", [1, 2], room)
    for chunk in tmp_path.rglob("*.safetensors"):
        os.utime(chunk, (0, 0))
    assert fill(tmp_path, "a", [1, 2], room) == []
    fill(tmp_path, "c", [1, 2], room)
    assert [fill(tmp_path, name, [1, 2], room) for name in "acb"] == [[], [], [1, 2]]
    assert len(fill(tmp_path, "too large", list(range(9)), room)) == 9
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.safetensors")) <= room * 1e9


def test_overwritten_values_are_computed_again(tmp_path):
    def compute(places):
        yield places, [torch.full((len(places), 4), 2.0)]

    def rows():
        return FeatureCache([tmp_path], 1, print).filled(["a"], [1, 2], compute, "")[0].rows([1, 2])

    rows()
    (chunk,) = tmp_path.glob("*/*.safetensors")
    chunk.write_bytes(chunk.read_bytes()[:-4] + b"\0\0\x80\x3f")
    assert rows().unique().tolist() == [2.0]
