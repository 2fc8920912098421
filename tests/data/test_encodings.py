"""Text in one encoding is read right, and text in two is refused by its line."""

import pytest

from capsight.errors import CapsightError
from capsight.utils.charsets import decode

UTF8, CP1252 = "a.jpg,ein großer Bär\n".encode(), "b.jpg,un café\n".encode("cp1252")
HEADER = b"image,caption\n"


def read(*pieces):
    return "".join(decode(lambda: pieces, "a.csv"))


@pytest.mark.parametrize(
    ("encoding", "caption"),
    [
        ("koi8-r", "Кошка сидит на окне"),
        ("euc-jp", "窓辺に座っている白い猫"),
        ("gb18030", "一只猫坐在窗台上"),
    ],
)
def test_any_encoding_that_the_library_knows(encoding, caption):
    text = f"image,caption\na.jpg,{caption}\n"
    assert read(text.encode(encoding)) == text


@pytest.mark.parametrize(
    ("pieces", "line"),
    [
        ([HEADER + UTF8 * 20 + CP1252 + UTF8], 22),
        ([HEADER + CP1252 + UTF8], 2),
        ([HEADER + CP1252 * 20 + UTF8], 2),
        ([HEADER + CP1252, UTF8 * 20], 2),
        ([HEADER + UTF8 * 20, CP1252], 22),
        ([HEADER + "a.jpg,一只猫坐在窗台上\n".encode() * 20 + CP1252], 22),
    ],
)
def test_utf8_with_other_rows_is_refused_at_the_first_of_those(pieces, line):
    with pytest.raises(CapsightError, match=rf"(?i)a\.csv, line {line}: not valid utf-8"):
        read(*pieces)
