from capsight.tracking.record import TrainingRecord
from capsight.utils.secrets import without_credentials


def test_a_record_keeps_every_point_even_where_a_figure_is_absent(tmp_path):
    record = TrainingRecord({"train.steps": "2"}, {"hardware": "CPU"}, "abc")
    record.log(1, {"train/loss": 0.1 + 0.2})
    record.log(2, {"train/loss": 0.0, "train/gradient_norm": 5.0, "val/loss": 1.0})
    record.save(tmp_path)
    loaded = TrainingRecord.load(tmp_path)
    assert loaded == record
    assert sorted(loaded.points()) == [
        ("train/gradient_norm", 2, 5.0),
        ("train/loss", 1, 0.1 + 0.2),
        ("train/loss", 2, 0.0),
        ("val/loss", 2, 1.0),
    ]


def test_addresses_are_shown_without_credentials():
    assert without_credentials("https://me:p@ss@host:80/a?token=b") == "https://host:80/a"
    assert without_credentials("sqlite:////a b/mlflow.db") == "sqlite:////a b/mlflow.db"
