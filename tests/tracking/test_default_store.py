import os

import mlflow
import pytest

from capsight.tracking.store import as_default_store

VARIABLE = "MLFLOW_TRACKING_URI"


@pytest.fixture
def use_a_store(monkeypatch):
    def use():
        with as_default_store(mlflow.MlflowClient("http://127.0.0.1:1")):
            assert mlflow.get_tracking_uri() == "http://127.0.0.1:1"

    yield use
    monkeypatch.undo()
    mlflow.set_tracking_uri(None)


def test_a_variable_that_is_unset_does_not_come_back(use_a_store, monkeypatch):
    monkeypatch.setenv(VARIABLE, "http://127.0.0.1:2")
    use_a_store()
    assert os.environ[VARIABLE] == "http://127.0.0.1:2"
    monkeypatch.delenv(VARIABLE)
    use_a_store()
    assert (VARIABLE in os.environ, mlflow.is_tracking_uri_set()) == (False, False)


def test_the_callers_default_store_and_variable_both_stay(use_a_store, monkeypatch):
    monkeypatch.setenv(VARIABLE, "http://127.0.0.1:2")
    mlflow.set_tracking_uri("http://127.0.0.1:3")
    monkeypatch.setenv(VARIABLE, "http://127.0.0.1:2")
    use_a_store()
    assert mlflow.get_tracking_uri() == "http://127.0.0.1:3"
    assert os.environ[VARIABLE] == "http://127.0.0.1:2"
