"""Defines what the formats' writers are given and their readers return."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenblend.formats.rows import RowRule
from tokenblend.fs.folder import Folder


class Document(NamedTuple):
    ids: NDArray[np.integer]
    mask: NDArray[np.uint8] | None = None
    """1 where the token is trained on; None means everywhere."""
    source: str = ""
    number: int = 0
    """Its sequence's place in that source's split, from 0."""
    start: int = 0
    """Where in that sequence it starts, if it is a piece of one."""


class Vocabulary(msgspec.Struct, frozen=True):
    size: int
    delimiter_id: int
    pad_id: int
    eos_id: int
    tokenizer_name: str


class MergedPart(msgspec.Struct, frozen=True):
    """A .bin/.idx pair, described so fully that reading it takes no look at its header."""

    prefix: str
    dtype: str
    masked: bool
    documents: int
    """Its sequences, which an export takes for documents: an empty document has none, and a split one several."""


class SourceTokens(msgspec.Struct, frozen=True):
    parts: list[MergedPart]
    tokens: int
    drawn_tokens: int
    """What goes beyond `tokens` comes from further passes."""
    eod_id: int | None
    """The token that was appended to its texts."""
    identity: str
    """A hash of its tokens. It seeds the shuffle, so that names and paths do not."""
    name: str
    share_tokens: int
    """What its weight asks for. `drawn_tokens` may be more, so that its last document is kept."""
    rows: RowRule | None
    """None if the format has no rows."""
    most_overshoot: int | None = None
    """If its last text would pass `drawn_tokens` by more than this, the text is cut there."""


@dataclass
class Export:
    """Tells a writer where its files go, and collects what it counts."""

    folder: Folder
    vocabulary: Vocabulary
    masked: bool
    seed: int
    has_budget: bool
    split: str
    split_sources: list[str]
    """The names of all the split's sources."""
    sources: list[SourceTokens]
    """Those that are mixed into these files."""
    counts: Counter[str] = field(default_factory=Counter)
