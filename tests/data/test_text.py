import re

import pytest

from capsight.config.schema import VocabularyConfig
from capsight.config.tokens import END, START, UNKNOWN
from capsight.data.text.normalization import mirror_caption, normalize_caption
from capsight.data.text.tokenizer import Tokenizer, train_tokenizer
from capsight.errors import CapsightError

CAPTIONS = ["A dog on the left", "Two cats, one ball", "the dog's bright ball"]
OTHER_SCRIPTS = ["समुद्र तट पर एक कुत्ता", "สุนัขวิ่งบนชายหาดน้ำ", "浜辺でボールを追いかける犬", "новый"]


def test_accents_go_from_latin_letters_only():
    assert normalize_caption(" Café\tNAI\u0308VE  Việt ", "latin") == "cafe naive viet"
    assert [normalize_caption(text, "latin") for text in OTHER_SCRIPTS] == OTHER_SCRIPTS
    assert normalize_caption("Café новый", "all") == "cafe новыи"
    assert normalize_caption("Cafe\u0301", "none") == "café"


def test_control_characters_are_white_space():
    assert normalize_caption("a\0dog\n\x1b", "none") == "a dog"


def test_a_flip_swaps_whole_words_only():
    assert mirror_caption("bright leftovers, left to right.") == "bright leftovers, right to left."


def test_truncation_keeps_the_end_token():
    tokenizer = train_tokenizer(CAPTIONS, VocabularyConfig(pieces=40))
    whole, cut = tokenizer.encode(CAPTIONS[1], 30), tokenizer.encode(CAPTIONS[1], 5)
    assert cut == [START, *whole[1:4], END]


def test_every_script_survives_a_round_trip(tmp_path):
    train_tokenizer(OTHER_SCRIPTS, VocabularyConfig(pieces=70)).save(tmp_path)
    tokenizer = Tokenizer.load(tmp_path)
    assert [tokenizer.decode(tokenizer.encode(text, 99)) for text in OTHER_SCRIPTS] == OTHER_SCRIPTS


def test_a_mirrored_caption_can_be_spelled():
    tokenizer = train_tokenizer(["left"], VocabularyConfig(pieces=14))
    assert UNKNOWN not in tokenizer.encode("right", 30)


@pytest.mark.parametrize(("size", "bound"), [(5000, r"(\d+) or less"), (6, r"(\d+) or more")])
def test_an_impossible_size_names_one_that_works(size, bound):
    with pytest.raises(CapsightError, match=r"vocabulary\.pieces") as error:
        train_tokenizer(CAPTIONS, VocabularyConfig(pieces=size))
    offered = int(re.search(bound, str(error.value))[1])
    assert len(train_tokenizer(CAPTIONS, VocabularyConfig(pieces=offered))) == offered


def test_padding_fills_the_size_with_pieces_that_are_never_used():
    tokenizer = train_tokenizer(CAPTIONS, VocabularyConfig(pieces=1000, pad=True))
    assert len(tokenizer) == 1000
    assert len(tokenizer.encode("a dog on the left", 30)) == 7
