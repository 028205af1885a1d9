"""The scan for benchmark items: what it finds, and what it takes for too little."""

import random
import re
import unicodedata

import pytest

from tokenblend.hashing import checksum
from tokenblend.selection.benchmarks.index import (
    MOST_ITEMS_PER_TEXT,
    SCAN_VERSION,
    BenchmarkIndex,
    BenchmarkItem,
    build_index,
    find_items,
)
from tokenblend.selection.benchmarks.letters import WINDOW, letters_of

QUESTION = "A well-known baker sells 1,200 rolls on Monday and doesn't sell any on Tuesday. How many rolls are left?"
TEMPLATE = "Read the following question with care and answer it with the letter of the single best choice below:"
CHINESE = "小明家里有三只猫和两条狗，他每天早上都要给它们喂食，请问一个星期他一共需要喂多少次才能完成任务？"


def words(seed, count):
    rng = random.Random(seed)
    return ["".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=rng.randint(3, 9))) for _ in range(count)]


def prose(seed, count):
    return " ".join(words(seed, count))


def index_of(items, ngram=13):
    return BenchmarkIndex.from_bytes(build_index([BenchmarkItem(item, ngram) for item in items]).to_bytes())


def scan(items, texts, ngram=13):
    return find_items(index_of(items, ngram), texts)


@pytest.mark.parametrize(
    "rewrite",
    [
        str.upper,
        str.swapcase,
        lambda text: re.sub("[-,.'?;，？。]", "", text),
        lambda text: re.sub("[-,.'?;，？。]", " ", text),
        lambda text: text.replace(" ", " \r\n\t\u00a0"),
        lambda text: text.replace(" ", ""),
        lambda text: "-\n".join(re.findall(".{1,7}", text)),
        lambda text: "\xad".join(text),
        lambda text: "**" + text.replace("'", "’").replace(" ", "_\0") + "**🙂",
        lambda text: unicodedata.normalize("NFD", text),
        lambda text: unicodedata.normalize("NFKC", text),
    ],
)
def test_an_item_is_found_however_it_is_written(rewrite):
    items = [
        QUESTION,
        "Who's the author of Moby-Dick?",
        "Wie groß ist die Straße in Köln?",
        "Ποιος είναι ο ψηλότερος λόφος;",
        "Сколько ёлок растёт в этом лесу?",
        "Işık hızı kaç kilometredir acaba?",
        "Deﬁne the ｆｕｌｌ ﬂow of x²",
        CHINESE,
        "中国的首都是哪里？",
        "日本で一番高い山はどこですか。",
        "ประเทศไทยมีกี่จังหวัดในปัจจุบัน",
        "대한민국의 수도는 어디에 있습니까?",
        "भारत की राजधानी कौन सी है?",
    ]
    texts = [f"{prose(1, 20)} {rewrite(item)} {prose(2, 20)}" for item in items]
    assert scan(items, [*texts, prose(1, 20)]) == [(number, number) for number in range(len(items))]


def test_an_item_is_found_at_any_depth():
    texts = [f"{'x' * depth} {QUESTION} tail" for depth in range(WINDOW - 130, WINDOW + 20, 7)]
    assert scan([QUESTION], ["", *texts, "\ud800"]) == [(number + 1, 0) for number in range(len(texts))]


@pytest.mark.parametrize("ngram", [6, 13, 30])
def test_hits_are_the_texts_that_share_a_run_of_words(ngram):
    rng = random.Random(ngram)
    items = [words(seed, 60) for seed in range(40)]
    texts, expected = [], []
    for number in range(300):
        item, length, start = rng.randrange(40), ngram + rng.randint(-2, 1), rng.randrange(25)
        texts.append(" ".join(words(1000 + number, 200) + items[item][start : start + length] + ["end"]))
        expected += [(number, item)] * (length >= ngram)
    assert scan(map(" ".join, items), texts, ngram) == expected


def test_each_item_has_its_own_ngram():
    index = build_index([BenchmarkItem(prose(1, 30), 8), BenchmarkItem(prose(2, 30), 13)])
    assert find_items(index, [prose(1, 10), prose(2, 10)]) == [(0, 0)]


def test_two_ideographs_are_a_word():
    text = re.sub(r"\W", "", CHINESE)
    assert scan([CHINESE], [f"前言{text[5:30]}后记", f"前言{text[5:31]}后记"]) == [(1, 0)]


def test_a_match_ends_with_a_word_and_within_a_text():
    near = ["What is 12 times 13 plus 145", "Somewhat is 12 times 13 plus 14", "What is 12 times", "13 plus 14"]
    assert scan(["What is 12 times 13 plus 14?"], [*near, "what is 12 times 13 plus 14"]) == [(4, 0)]


def test_items_that_are_too_short_are_named_and_never_hit():
    items = ["", "?!", "Yes", QUESTION, "it is on the way", "configuration options", "你好", "ACGT" * 10]
    index = index_of(items)
    assert index.unmatchable == [0, 1, 2, 4, 5, 6]
    assert find_items(index, items) == [(3, 3), (7, 7)]


@pytest.mark.parametrize("template", [TEMPLATE, " ".join(TEMPLATE.split()[:11])])
def test_a_shared_template_is_no_hit_even_with_the_first_words_of_an_item(template):
    index = index_of([f"{template} {prose(seed, 20)}" for seed in range(10)])
    texts = [template, f"{template} {prose(3, 2)} {prose(99, 20)}", prose(3, 20)]
    assert find_items(index, texts) == [(2, 3)]
    assert index.boilerplate_ngrams > 0


def test_an_item_made_of_shared_parts_is_found_whole():
    parts = [prose(seed, 15) for seed in range(8)]
    items = [f"{first} {second}" for first in parts for second in parts]
    assert scan(items, [parts[1], f"so {items[21]} then"]) == [(1, 21)]


def test_copies_of_an_item_are_not_boilerplate():
    index = index_of([prose(0, 20), *[prose(1, 30), prose(1, 30).upper()] * 50])
    assert (index.boilerplate_ngrams, index.unmatchable) == (0, [])
    expected = [(text, item + 1) for text in (0, 1) for item in range(MOST_ITEMS_PER_TEXT)]
    assert find_items(index, [prose(1, 30), prose(1, 14)]) == expected


@pytest.mark.parametrize(
    "run",
    [
        ", ".join(map(str, range(1000, 1030))),
        " ".join(f"0x{byte:02x}" for byte in range(160, 190)),
        " ".join("abcdefghijklmnopqrstuvwxyz"),
        "True False False " * 10,
    ],
)
def test_numbers_and_repeats_are_no_hit(run):
    item = f"Continue this list: {run}"
    assert scan([item], [f"a list {run}", item]) == [(1, 0)]


def test_the_best_items_come_first():
    items = [prose(seed, 40) for seed in range(6)] + [prose(6, 5)]
    text = " stop ".join([prose(seed, 14 + 4 * seed) for seed in range(6)] + [items[6]])
    assert scan(items, [text]) == [(0, 6), (0, 5), (0, 4), (0, 3)]


def test_nothing_to_find_or_to_scan():
    assert scan([], [QUESTION]) == scan([""], [QUESTION]) == scan([QUESTION], []) == scan([QUESTION], [""]) == []


def test_the_scan_is_that_of_its_version():
    """Stored hits are keyed by SCAN_VERSION, so raise it with these checksums."""
    letters = letters_of(["".join(map(chr, range(0x110000)))])
    index = build_index([BenchmarkItem(text, 13) for text in (QUESTION, CHINESE, "Who painted the Mona Lisa?")])
    found = SCAN_VERSION, checksum(letters.codes.astype("<u4").tobytes()), checksum(index.to_bytes())
    assert found == (2, "65fa27aeb94bfca17ba84d9e6a5b11a2", "860e6dcf2c9d7e457508b633f93b4016")
