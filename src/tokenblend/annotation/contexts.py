"""Lists the contexts of a merged source, and reads their tokens. A context is what the student attends over."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokenblend.arrays import Fragments, Integers, bounds_of
from tokenblend.export.batches import MergedPart, gather, gather_column, read_exactly
from tokenblend.export.rows import RowRule, endings, fragments_of, kept_lengths
from tokenblend.hashing import key_of
from tokenblend.limits import LIMITS
from tokenblend.store.columns import LOSS_MASK
from tokenblend.store.prefixes import LENGTHS_OFFSET_BYTES


@dataclass(frozen=True)
class Contexts:
    """Stretches of one split's sequences, each of which the teacher is to read from its start."""

    key: str
    """A hash of the split's tokens, and of whatever decides the stretches."""
    parts: list[MergedPart]
    blocks: Callable[[], Iterable[Fragments]]
    """Gives the stretches, in any order. Their `documents` count the split's sequences over all its parts."""


def row_contexts(parts: list[MergedPart], parts_key: str, rule: RowRule) -> Contexts:
    """Give the fragments that the exports and `load` lay into rows."""
    return Contexts(key_of(parts_key, rule), parts, functools.partial(_row_fragments, parts, rule))


def runs_of(lengths: NDArray[np.integer], tokens: int) -> Iterator[slice]:
    """Group neighbours, so that those of a group start within `tokens` of each other."""
    firsts = np.flatnonzero(np.diff(bounds_of(lengths)[:-1] // tokens, prepend=-1, append=-1))
    return itertools.starmap(slice, itertools.pairwise(firsts.tolist()))


def _row_fragments(parts: list[MergedPart], rule: RowRule) -> Iterator[Fragments]:
    before = 0
    for part in parts:
        offset_tokens = 0
        for lengths in _lengths_of(part):
            for fragments in _fragments_at(part, offset_tokens, lengths, rule):
                yield fragments._replace(documents=before + fragments.documents)
            before, offset_tokens = before + len(lengths), offset_tokens + int(lengths.sum())


def _lengths_of(part: MergedPart) -> Iterator[Integers]:
    for first in range(0, part.documents, LIMITS.sorted_at_once_rows):
        bounds = (first, min(first + LIMITS.sorted_at_once_rows, part.documents))
        data = read_exactly(f"{part.prefix}.idx", *(LENGTHS_OFFSET_BYTES + 4 * bound for bound in bounds))
        lengths = np.frombuffer(data, "<i4").astype(np.int64)
        yield from (lengths[run] for run in runs_of(lengths, LIMITS.piece_tokens))


def _fragments_at(part: MergedPart, offset_tokens: int, lengths: Integers, rule: RowRule) -> Iterator[Fragments]:
    offsets, is_masked = offset_tokens + bounds_of(lengths), LOSS_MASK.name in part.columns

    def read_masks(documents: Integers, starts: Integers, counts: Integers) -> NDArray[np.integer]:
        return gather_column(LOSS_MASK, [part], np.zeros_like(documents), offsets[documents] + starts, counts)

    kept = kept_lengths(lengths, rule, read_masks if is_masked else None)
    fragments = fragments_of(kept, rule)
    yield Fragments(*(values[fragments.lengths > 0] for values in fragments))
    if is_masked and rule.overlong == "unstated":
        yield endings(lengths, kept, rule, read_masks)


def read_contexts(parts: Sequence[MergedPart], fragments: Fragments) -> list[NDArray[np.integer]]:
    """Read each fragment's tokens."""
    before = bounds_of(np.array([part.documents for part in parts]))
    files = np.searchsorted(before, fragments.documents, "right") - 1
    # A sequence's offset is two of the 4-byte words of the .idx, after a word of length for each sequence.
    words = np.diff(before)[files] + 2 * (fragments.documents - before[files])
    indexes = [f"{part.prefix}.idx" for part in parts]
    offsets_bytes = gather(indexes, "<u4", files, words, np.full_like(words, 2), LENGTHS_OFFSET_BYTES).view("<i8")
    dtype = np.dtype(parts[0].dtype)
    starts = offsets_bytes // dtype.itemsize + fragments.starts
    ids = gather([f"{part.prefix}.bin" for part in parts], dtype, files, starts, fragments.lengths)
    return [ids[start:stop] for start, stop in itertools.pairwise(bounds_of(fragments.lengths).tolist())]
