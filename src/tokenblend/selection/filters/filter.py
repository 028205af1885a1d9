"""The one way to leave documents out: a named mask over a chunk's documents.

A mask never changes a chunk, so no new filter, bound or benchmark tokenizes anything again. What it covers is counted
under its reason, and does not use up the cap. A document that several masks cover counts for the first.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenblend.errors import TransientError
from tokenblend.fs.folder import Folder
from tokenblend.hashing import among, checksum
from tokenblend.store.chunks import ChunkIndex
from tokenblend.store.layout import Store

Flags = NDArray[np.bool_]

Hashed = Literal["text", "tokens"]
"""Which of a document's two hashes is meant. No tokenizer or option moves that of its text, which is its id."""


@dataclass(frozen=True)
class ChunkFacts:
    """What masks know of a chunk."""

    index: ChunkIndex
    unmatched_lines: NDArray[np.uint32]
    """The records that `where` does not match."""
    contaminated_lines: NDArray[np.uint32]
    """The records that hold an item of a benchmark whose action is `drop`."""

    def hashes(self, of: Hashed) -> NDArray[np.uint64]:
        return self.index.text_hashes if of == "text" else self.index.hashes


class Mask(msgspec.Struct, frozen=True):
    reason: str

    def covers(self, chunk: ChunkFacts) -> Flags:
        raise NotImplementedError


class Unmatched(Mask, frozen=True):
    def covers(self, chunk: ChunkFacts) -> Flags:
        return np.isin(chunk.index.lines, chunk.unmatched_lines)


class Contaminated(Mask, frozen=True):
    def covers(self, chunk: ChunkFacts) -> Flags:
        return np.isin(chunk.index.lines, chunk.contaminated_lines)


class ShorterThan(Mask, frozen=True):
    tokens: int

    def covers(self, chunk: ChunkFacts) -> Flags:
        return chunk.index.lengths < self.tokens


class PromptsAbove(Mask, frozen=True):
    """Covers the documents whose prompt has a key above `last`. A text's key is its id."""

    last: int
    common: tuple[int, ...] = ()
    """Keys that are passed over: for the whole prompt's, and then for the document's id."""
    covers_common: bool = False
    """Whether it also covers every document whose whole prompt is common."""

    def up_to(self, last: int) -> "PromptsAbove":
        return msgspec.structs.replace(self, last=last)

    def keys_of(self, index: ChunkIndex) -> NDArray[np.uint64]:
        keys = index.text_hashes
        for column in index.prompts.T[::-1] if index.packed_prompts else ():
            keys = np.where(np.isin(column, np.array(self.common, np.uint64)), keys, column)
        return keys

    def covers(self, chunk: ChunkFacts) -> Flags:
        covered = self.keys_of(chunk.index) > np.uint64(self.last)
        if self.covers_common:
            covered |= np.isin(chunk.index.prompts, np.array(self.common, np.uint64)).all(axis=1)
        return covered


class SamePrompt(Mask, frozen=True):
    """Covers the pairs and conversations that have a prompt whose key is in a file of the store."""

    folder: str
    name: str
    common: tuple[int, ...] = ()
    """Keys that cover nothing."""

    @classmethod
    def of(cls, reason: str, keys: NDArray[np.uint64], store: Store) -> list[Mask]:
        return [cls(reason, *save_hashes(np.unique(keys), store))] if len(keys) else []

    def covers(self, chunk: ChunkFacts) -> Flags:
        if not chunk.index.packed_prompts:
            return np.zeros(len(chunk.index.hashes), bool)
        keys = chunk.index.prompts.ravel()
        is_held = among(keys, _saved_hashes(self.folder, self.name)) & ~np.isin(keys, np.array(self.common, np.uint64))
        return np.asarray(is_held.reshape(-1, 2).any(axis=1))


class HashList(Mask, frozen=True):
    """Covers the documents whose hash is in a file of the store, which keeps jobs small however many there are."""

    of: Hashed
    folder: str
    name: str

    @classmethod
    def saved(cls, reason: str, of: Hashed, hashes: NDArray[np.uint64], store: Store) -> "HashList":
        return cls(reason, of, *save_hashes(np.unique(hashes), store))

    def covers(self, chunk: ChunkFacts) -> Flags:
        return among(chunk.hashes(self.of), _saved_hashes(self.folder, self.name))


class NotUsedTimes(Mask, frozen=True):
    """Covers the documents that are not in exactly so many of the earlier stages, by their text or their tokens."""

    times: int
    text_hashes: tuple[str, str]
    tokens_hashes: tuple[str, str]
    """Each as `save_hashes` gave it, with a hash once for each stage that holds it."""

    def covers(self, chunk: ChunkFacts) -> Flags:
        by_text = _occurrences(chunk.hashes("text"), _saved_hashes(*self.text_hashes))
        return (
            np.maximum(by_text, _occurrences(chunk.hashes("tokens"), _saved_hashes(*self.tokens_hashes))) != self.times
        )


def _occurrences(hashes: NDArray[np.uint64], known: NDArray[np.uint64]) -> NDArray[np.intp]:
    return np.searchsorted(known, hashes, "right") - np.searchsorted(known, hashes, "left")


def save_hashes(in_order: NDArray[np.uint64], store: Store) -> tuple[str, str]:
    """Write sorted hashes where workers find them, and give the folder and the name."""
    packed, folder = in_order.astype("<u8", copy=False).view(np.uint8).data, store.memos("held-out")
    folder.write(name := checksum(packed), packed, durable=False)
    return folder.url, name


@functools.lru_cache(maxsize=16)
def _saved_hashes(folder: str, name: str) -> NDArray[np.uint64]:
    if checksum(packed := Folder(folder).read(name)) != name:
        raise TransientError(f"{folder}/{name} fails its checksum.")
    return np.frombuffer(packed, "<u8")


def apply_masks(masks: Sequence[Mask], chunk: ChunkFacts) -> tuple[Flags, dict[str, int]]:
    """Give the documents that any mask covers, and how many each reason accounts for."""
    covered = np.zeros(len(chunk.index.lengths), bool)
    counts: dict[str, int] = {}
    for mask in masks:
        if count := int(np.count_nonzero(new := mask.covers(chunk) & ~covered)):
            counts[mask.reason] = counts.get(mask.reason, 0) + count
            covered |= new
    return covered, counts
