"""A filter leaves documents out of a selection. It owns its reason, its key and, if it reads records, its cache.

A filter never changes a chunk, so a new one tokenizes nothing again. What it drops is counted under its reason, and
does not use up the cap. A document that several filters drop counts for the first.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenblend.documents.kinds import contents_of
from tokenblend.fs.folder import Folder
from tokenblend.hashing import key_of
from tokenblend.sources.record_lines import SpooledLines, blocks_of
from tokenblend.sources.segments import TokenRows
from tokenblend.store.chunks import ChunkIndex, Tally
from tokenblend.store.layout import Store
from tokenblend.store.memos import PackedMemo
from tokenblend.store.options import Recipe

Flags = NDArray[np.bool_]
Records = bytes | SpooledLines | TokenRows

NOT_SAMPLED = "not_sampled"
"""The reason of a filter that only steers a sample. What it passes over is not reported as dropped."""


class Answer(msgspec.Struct):
    """What a filter found in a chunk's records."""

    packed_dropped: bytes
    """The lines of the records that it drops."""


@dataclass(frozen=True)
class ChunkFacts:
    """What filters know of a chunk."""

    index: ChunkIndex
    answers: Mapping[type["Filter"], Answer]


class Filter(msgspec.Struct, frozen=True):
    """Its fields are its settings. It travels to the workers with every job."""

    reason: ClassVar[str]
    version: ClassVar[int] = 1
    """Raise it when the same settings would drop other documents."""

    def key(self) -> str:
        """Key all that decides what it drops. Override it only if a field is no plain value, or names a place."""
        return key_of(type(self).__name__, self.version, msgspec.to_builtins(self, order="deterministic"))

    def prepared(self, store: Store) -> "Filter":
        """Give the filter to apply, after any work that its key does not need."""
        return self

    def drops(self, chunk: ChunkFacts) -> Flags:
        """Flag the documents to leave out."""
        raise NotImplementedError


class RecordFilter(Filter, frozen=True):
    """Needs more than a chunk's index. Its answers are cached, so that the input is read once for each key."""

    answer_type: ClassVar[type[Answer]] = Answer

    def cache(self, folder: Folder, name: str) -> PackedMemo[Any]:
        return PackedMemo(folder, f"{self.key()}/{name}", self.answer_type)

    def drops(self, chunk: ChunkFacts) -> Flags:
        return np.isin(chunk.index.lines, unpack_lines(chunk.answers[type(self)].packed_dropped))


class TextFilter(RecordFilter, frozen=True):
    """Reads each record's `RenderedText.content()`. Its answer is cached under the chunk's key."""

    def drops_text(self, text: str) -> bool:
        raise NotImplementedError

    def examine(self, records: Records, recipe: Recipe) -> Answer:
        """Override this in place of `drops_text` to judge many texts at once, or to keep more in the answer."""
        dropped = []
        for texts in texts_by_line(records, recipe):
            dropped += [line for line, text in texts.items() if self.drops_text(text)]
        return Answer(pack_lines(dropped))


def texts_by_line(records: Records, recipe: Recipe) -> Iterator[dict[int, str]]:
    """Yield the records' texts, a bounded number at a time. Token shards have none."""
    if isinstance(records, TokenRows):
        return
    for lines_before, block in blocks_of(records):
        yield {lines_before + line: text for line, text in contents_of(block, recipe, Tally()).items()}


def pack_lines(lines: Sequence[int], lines_before: int = 0) -> bytes:
    return (np.array(lines, "<u4") + lines_before).tobytes()


def unpack_lines(packed: bytes) -> NDArray[np.uint32]:
    return np.frombuffer(packed, "<u4")


def apply_filters(filters: Sequence[Filter], chunk: ChunkFacts) -> tuple[Flags, dict[str, int]]:
    """Flag the documents that any filter drops, and count them by reason."""
    dropped = np.zeros(len(chunk.index.lines), bool)
    counts: dict[str, int] = {}
    for filter in filters:
        newly_dropped = filter.drops(chunk) & ~dropped
        count = int(np.count_nonzero(newly_dropped))
        if count:
            counts[filter.reason] = counts.get(filter.reason, 0) + count
            dropped |= newly_dropped
    return dropped, counts
