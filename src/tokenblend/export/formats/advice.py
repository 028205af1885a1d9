"""What the formats' advice to trainers is made of: obstacles, and names that a trainer's parser takes as plain text."""

import itertools
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import yaml

from tokenblend.store.exports import Shard

_NEXT_TRAINER = re.compile(r"\n\n(?=# (?:TRL's )?(Trainer|axolotl|GRPO|GKD)\b)")


class Obstacle(NamedTuple):
    """Something that is known to hang or crash a trainer, or to give it wrong data."""

    reason: str
    """With the fix."""
    entries: tuple[str, ...] = ()
    """The entries of `trainer_arguments` that it rules out. With none, it rules out all those of its output."""
    until_copied: bool = False
    """Whether the files are sound, and only lie where the trainer cannot read them."""

    def rules_out(self, entry: str) -> bool:
        return not self.entries or entry in self.entries

    @property
    def makes_output_useless(self) -> bool:
        return not self.entries and not self.until_copied


Problem = Obstacle | str
"""Plain text is a warning: the arguments work, but something about them may surprise."""


def first_smaller(shards: Sequence[Shard], split: str, tokens: int) -> Shard | None:
    """Find a shard of a split that has fewer tokens than a trainer needs."""
    return next((shard for shard in shards if shard.split == split and shard.tokens < tokens), None)


def withheld(*reasons: str) -> str:
    """Word the reasons as comments, so that pasting them starts no trainer."""
    return "\n".join("# No arguments: " + " ".join(reason.splitlines()) for reason in reasons)


def is_withheld(arguments: str) -> bool:
    return all(line.startswith("#") for line in arguments.splitlines())


def snippets_of(arguments: Mapping[str, str]) -> dict[str, str]:
    """Give each trainer's text by itself. Those of `hf` and `records` serve several; the first keeps the name."""
    snippets = {}
    for entry, text in arguments.items():
        snippets[entry], *rest = _NEXT_TRAINER.split(text)
        snippets |= dict(zip(map(str.lower, rest[::2]), rest[1::2], strict=True))
    return snippets


def safe_names(names: Sequence[str]) -> list[str]:
    """Give each name a distinct spelling that needs no quotes in a shell, a file name or a CSV, and is no flag.

    A name that is safe already keeps its spelling, unless it comes twice.
    """
    reserved = {name for name in names if _safe(name) == name}
    given: dict[str, None] = {}
    for name in names:
        stem = spelling = _safe(name)
        numbers = itertools.count(2)
        while spelling in given or (spelling != name and spelling in reserved):
            spelling = f"{stem}-{next(numbers)}"
        given[spelling] = None
    return list(given)


def _safe(name: str) -> str:
    unaccented = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    return re.sub(r"[^\w.-]+", "_", unaccented).lstrip("-.")[:100] or "source"


def c_glob_text(path: str) -> str:
    """Escape a path for the C library's glob(), which llm.c and llmq call. llmq also expands braces."""
    return re.sub(r"([\\*?\[{}])", r"\\\1", path)


def hydra_value(value: object) -> str:
    """Spell a value in Hydra's override grammar, in which commas, brackets and spaces have a meaning."""
    if isinstance(value, list | tuple):
        return f"[{','.join(map(hydra_value, value))}]"
    if not isinstance(value, str):
        return "null" if value is None else str(value).lower()
    if re.fullmatch(r"[\w/.*:@+-]+", value, re.ASCII):
        return value
    return '"' + re.sub(r'(\\*)("|\$\{)', r"\1\1\\\2", value) + '"'


def yaml_lines(config: dict[str, object]) -> list[str]:
    return yaml.safe_dump(config, sort_keys=False, allow_unicode=True, width=1 << 20).splitlines()
