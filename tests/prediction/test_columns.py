"""A table's ids and columns reach predictions and search results."""

import json

import pyarrow.parquet as pq
import pytest

from capsight.api.session import Session
from capsight.cli.main import main
from pictures import catalogue_row, write_catalogue


def catalogue(folder, price):
    rows = [
        catalogue_row(n, code=f"{n:03}", price=price * n, caption=f"item {n}") for n in range(12)
    ]
    return write_catalogue(folder / "shop", [row | {"sku": f"S{row['code']}"} for row in rows])


@pytest.fixture
def model(corpus, tmp_path):
    corpus.bundle().save(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize("source", ["shop/table.csv", "shop"])
def test_a_new_price_reaches_predictions_and_results_and_embeds_nothing(
    model, tmp_path, source, capsys
):
    session = Session(None)
    for price, embedded in ((2, 12), (2.5, 0)):
        catalogue(tmp_path, price)
        wanted = {"id": "S003", "columns": {"caption": "item 3", "code": "003", "price": 3 * price}}
        assert session.predict(model, tmp_path / source, tmp_path / "rows").predicted == embedded
        (row,) = pq.read_table(tmp_path / "rows", filters=[("image", "=", "3.jpg")]).to_pylist()
        assert ascii({key: row[key] for key in wanted}) == ascii(wanted)
        assert session.index(model, tmp_path / source, tmp_path / "index").predicted == embedded
        query = ("--image", str(tmp_path / "shop/3.jpg"), "--top", "1", "--json")
        assert main(["search", str(model), str(tmp_path / "index"), *query]) == 0
        (found,) = json.loads(capsys.readouterr().out)
        assert found == wanted | {"image": query[1], "score": pytest.approx(1, abs=1e-4)}


def test_the_id_column_may_be_named_and_a_result_unpacks_as_image_and_score(model, tmp_path):
    table, query = catalogue(tmp_path, 1), tmp_path / "shop/5.jpg"
    Session(None).index(model, table, tmp_path / "index", reading={"id_column": "code"})
    (match,) = Session(None).search(model, tmp_path / "index", image=query, top=1)
    image, score = match
    assert (image, score, match.id, match.columns["sku"]) == (
        str(query),
        match.score,
        "005",
        "S005",
    )


def test_the_word_none_is_searched_for_as_a_word(model, tmp_path, capsys):
    catalogue(tmp_path, 1)
    assert main(["search", str(model), str(tmp_path / "shop"), "--text", "none"]) == 1
    said = capsys.readouterr().err
    assert main(["search", str(model), str(tmp_path / "shop"), "--text", "a word"]) == 1
    assert (said, "Give one of the two" in said) == (capsys.readouterr().err, False)
