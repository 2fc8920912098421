"""A served request with many prompts does not hold up the others."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
from mlflow.exceptions import MlflowException

from capsight.serving import mlflow_model as pyfunc
from running import until
from tiny_models import config_for, started


@pytest.fixture
def model(corpus, hub, tmp_path):
    started(corpus, config_for(hub)).save(tmp_path)
    return pyfunc._ServedModel(str(tmp_path), {})


def request(corpus, labels, templates):
    names, forms = [f"red {n}" for n in range(labels)], [f"{{}} {n}" for n in range(templates)]
    image = pd.DataFrame({"image": [corpus.val_images()[0].read_bytes()]})
    return image, {"labels": names, "templates": forms}


def test_a_small_request_waits_for_one_batch_of_a_large_one(model, corpus):
    batches, has_begun = [], threading.Event()

    def count(_, texts):
        batches.append(len(texts[0]))
        if not has_begun.is_set():
            has_begun.set()
            until(lambda: any(queue._work_queue.qsize() for queue in model._queues.values()))

    model._predictor.bundle.network.towers.text.register_forward_pre_hook(count)
    with ThreadPoolExecutor(1) as client:
        large = client.submit(model.predict, *request(corpus, 16, 8))
        assert has_begun.wait(60)
        model.predict(pd.DataFrame({"text": ["a ring"]}))
    assert (batches, len(large.result()["scores"][0])) == ([32, 1, 32, 32, 32], 16)


def test_too_many_prompts_are_refused_before_any_work(model, corpus, monkeypatch):
    monkeypatch.setenv(pyfunc._IS_SERVED, "true")
    with pytest.raises(MlflowException, match="300 labels by 100 templates"):
        model.predict(*request(corpus, 300, 100))
    assert not model._queues
