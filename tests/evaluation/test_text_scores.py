import random
import shutil
from collections import defaultdict
from statistics import fmean

import pytest
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge
from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer

from capsight.evaluation.metrics.text import bleu, cider_d, rouge_l
from capsight.evaluation.metrics.words import scoring_words


def ours(candidates, references):
    rouge = fmean(map(rouge_l, candidates, references))
    return [fmean(cider_d(candidates, references)), *bleu(candidates, references), rouge]


def theirs(candidates, references):
    scores = [
        scorer.compute_score(references, candidates)[0] for scorer in (Cider(), Bleu(), Rouge())
    ]
    return [scores[0], *scores[1], scores[2]]


@pytest.mark.parametrize("seed", range(6))
def test_on_the_same_words_each_score_is_the_coco_servers(seed):
    dice = random.Random(seed)

    def text(shortest, longest=14):
        return dice.choices("abcdefg", k=dice.randint(shortest, longest))

    # From too short for any 4-gram, to longer than the references.
    candidates = [text(0, 3 + 4 * seed) for _ in range(30)]
    references = [[text(1) for _ in range(dice.randint(1, 5))] for _ in range(30)]
    expected = theirs(
        {i: [" ".join(words)] for i, words in enumerate(candidates)},
        {i: [" ".join(words) for words in texts] for i, texts in enumerate(references)},
    )
    assert ours(candidates, references) == pytest.approx(expected, abs=1e-8)


@pytest.mark.skipif(not shutil.which("java"), reason="the COCO server's tokenizer needs Java")
def test_on_raw_flickr8k_text_each_score_is_near_the_coco_servers(shared_data):
    captions = defaultdict(list)
    for line in (shared_data / "flickr8k/Flickr8k.token.txt").read_text().splitlines():
        name, text = line.split("\t")
        captions[name.partition("#")[0]].append(text)
    names = (shared_data / "flickr8k/Flickr_8k.devImages.txt").read_text().split()
    tokenized = PTBTokenizer().tokenize({n: [{"caption": t} for t in captions[n]] for n in names})
    # One person's caption against the other four's.
    expected = theirs({n: tokenized[n][:1] for n in names}, {n: tokenized[n][1:] for n in names})
    words = [[scoring_words(text) for text in captions[name]] for name in names]
    found = ours([word[0] for word in words], [word[1:] for word in words])
    print("largest difference", max(abs(a - b) for a, b in zip(found, expected, strict=True)))
    assert found == pytest.approx(expected, abs=0.005)


def test_words():
    text = "A \"tri-colored\" dog's ball,isn't 1,000 (or 2.5) ; it 's black & white."
    expected = "a tri-colored dog 's ball is n't 1,000 -lrb- or 2.5 -rrb- it 's black & white"
    assert " ".join(scoring_words(text)) == expected


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("一只狗在草地上跑。", 8),
        ("浜辺でボールを追う犬", 10),
        ("สุนัขวิ่งบนหาด", 10),
        ("T恤上有 2024 年", 6),
        ("해변 을 달리는 개", 4),
    ],
)
def test_perfect_captions_score_one_in_any_script(text, words):
    found = scoring_words(text)
    assert len(found) == words
    assert bleu([found], [[found]])[3] == pytest.approx(1)
    assert 0.5 < rouge_l(found[:-1], [found]) < 1
