"""Tells the names of splits from the names of topics. Runs and `init` share this rule."""

import re
from collections.abc import Collection, Iterable
from typing import Literal

from tokenblend.sources.extensions import COMPRESSED_NAME, EXTENSIONS, extension_of

Purpose = Literal["train", "valid", "test"]
Words = tuple[str, ...]
_PURPOSES: dict[str, Purpose] = {
    **dict.fromkeys(("train", "training", "trainset"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "valset", "dev", "devset", "eval", "evaluation"), "valid"),
    **dict.fromkeys(("test", "testing", "testset", "devtest", "holdout", "heldout"), "test"),
}
SPLIT_WORD = re.compile(rf"(?<![a-z0-9])({'|'.join(_PURPOSES)})(?![a-z])", re.IGNORECASE)
_MAY_BE_EVALUATION = re.compile("val|dev|test|holdout|heldout", re.IGNORECASE)
_OFTEN_TOPICS = {"dev", "eval", "evaluation", "testing", "training"}
_OF_PROJECTS = re.compile(
    r"pyi?|ipynb|[ch](pp|xx)?|cc|cuh?|cs|java|kt|scala|go|rs|[jt]sx?|mjs|vue|rb|php|pl|lua|r|jl|swift|dart|hs|exs?|zig"
    r"|sh|sql|s?css|html?|rst|tex|ya?ml|toml"
)
"""The extensions in a source tree, whose `test/` folder and `test.py` are no split."""
_ALSO_LANGUAGES = ("cs", "pl")
_FILLERS = {"of", "part", "shard", "chunk", "set", "split", "data"}
_HASH = re.compile(r"(?<![a-z0-9])(?=[a-f]*\d)[0-9a-f]{8,}(?![a-z0-9])")
_LAST_WORD = re.compile(r"[_.-](test|val|valid|validation)([_.-]\d+[_-]of[_-]\d+.*)?$", re.IGNORECASE)


def purposes_of(paths: Iterable[str]) -> dict[str, Purpose]:
    """Say which of some files, or of a dataset's splits, are named for training, validation or testing.

    A name that is only a split's word and numbers is that split. In a longer name the word may belong to a topic, as
    in `web-dev-notes`, so that takes more evidence: see `_in_longer_name`.
    """
    stems = {path: _stems(path) for path in paths}
    words = {stem: _words(stem) for stem in {stem for parts in stems.values() for stem in parts}}
    known = set(words.values())
    languages = {name[-1] for name in known if "train" in name and name[-1] in _ALSO_LANGUAGES}  # as in `train.cs`
    beside_train = {
        tuple(parts[:depth])
        for parts in stems.values()
        for depth, folder in enumerate(parts[:-1])
        if words[folder] == ("train",)
    }
    purposes = {}
    for path, parts in stems.items():
        if _OF_PROJECTS.fullmatch(extension_of(path)) and extension_of(path) not in languages:
            parts = [folder for depth, folder in enumerate(parts[:-1]) if tuple(parts[:depth]) in beside_train]
        is_text = EXTENSIONS.get(extension_of(path)) == "text"
        bare = (_of_bare_name(words[stem], known, is_text) for stem in reversed(parts))
        longer = (_in_longer_name(stem, words[stem], known, is_text) for stem in reversed(parts))
        if purpose := next(filter(None, bare), None) or next(filter(None, longer), None):
            purposes[path] = purpose
    return purposes


def for_evaluation(paths: Iterable[str]) -> set[str]:
    return {path for path, purpose in purposes_of(paths).items() if purpose != "train"}


def unnamed_evaluation(paths: Collection[str], root: str, pattern: str) -> set[str]:
    """Pick the test and validation files among those that `pattern` finds below `root`, unless the two name them."""
    if not any(map(_MAY_BE_EVALUATION.search, paths)):
        return set()
    folder = root.rstrip("/").rpartition("/")[2]
    of_folder = purposes_of([folder]).get(folder)
    start = "train/" if of_folder == "train" else ""  # so that the folder's files count as they do from above it
    purposes = purposes_of(start + path for path in paths)
    if of_folder in ("valid", "test") and "train" not in purposes.values():
        return set()
    named = {_PURPOSES.get(word) for word in _words(pattern)} | {"train"}
    return {path.removeprefix(start) for path, purpose in purposes.items() if purpose not in named}


def _stems(path: str) -> list[str]:
    *folders, name = path.split("/")
    name = COMPRESSED_NAME.sub("", name)
    has_extension = extension_of(name) in (*EXTENSIONS, "bin", "idx")
    return [*folders, name.rpartition(".")[0] if has_extension else name]


def _words(stem: str) -> Words:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", _HASH.sub("", stem))
    return tuple(word for word in re.findall(r"[^\W\d_]+", spaced.lower()) if word not in _FILLERS)


def _of_bare_name(words: Words, known: set[Words], is_text: bool) -> Purpose | None:
    if len(words) != 1 or (is_text and words[0] in _OFTEN_TOPICS and not _has_twin(words, 0, known)):
        return None
    return _PURPOSES.get(words[0])


def _in_longer_name(stem: str, words: Words, known: set[Words], is_text: bool) -> Purpose | None:
    """Take a word for a split if the name has a twin of another split, as `wiki.test` has in `wiki.train`.

    A plain text's name is a title, so nothing else counts for it. For records, so do the same name without the word, a
    neighbour named `train`, a start as in `test_gen` beside `train_sft`, and an ending as in `gsm8k_test`.
    """
    for position in reversed(range(len(words))):
        word = words[position]
        if word not in _PURPOSES:
            continue
        if _has_twin(words, position, known):
            return _PURPOSES[word]
        if is_text:
            continue
        rest = words[:position] + words[position + 1 :]
        is_beside_train = ("train",) in known and (position == 0 or word not in _OFTEN_TOPICS)
        if rest in known or is_beside_train or (position == len(words) - 1 and _LAST_WORD.search(stem)):
            return _PURPOSES[word]
        if position == 0 and _PURPOSES[word] != "train" and any(name[:1] == ("train",) for name in known):
            return _PURPOSES[word]
    return None


def _has_twin(words: Words, position: int, known: set[Words]) -> bool:
    others = (word for word, purpose in _PURPOSES.items() if purpose != _PURPOSES[words[position]])
    return any((*words[:position], other, *words[position + 1 :]) in known for other in others)
