"""Mixes the sources into one stream of documents in which every stretch has the blend's mix, in bounded memory.

A source is shuffled in two steps: its blocks of neighbouring documents, then the documents within a window of
blocks. A document's time is the tokens before its middle, over all that its source supplies. Merging by time
keeps every source within one document of its share.
"""

import heapq
import itertools
import operator
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import msgspec
import numpy as np

from tokenblend.formats.documents import Document
from tokenblend.formats.prefix import Prefix
from tokenblend.hashing import scramble, seed_of

_BLOCK_TOKENS = 32 << 10
_BLOCK_DOCUMENTS = 256
_WINDOW_BLOCKS = 1024
"""Shared among the sources."""
_LEAST_WINDOW_BLOCKS = 16
_INDEX_STEP = 1 << 20


class SourceTokens(msgspec.Struct, frozen=True):
    prefixes: list[str]
    tokens: int
    drawn_tokens: int
    """What goes beyond `tokens` comes from further passes."""
    eod_id: int | None
    identity: str
    """A hash of its tokens. It seeds the shuffle, so that names and paths do not."""
    name: str


class _Block(NamedTuple):
    prefix: int
    first: int
    last: int
    offset_tokens: int


def interleave(supplies: list[SourceTokens], seed: int) -> Iterator[Document]:
    total = sum(supply.drawn_tokens for supply in supplies)
    streams = [
        _timed(supply, seed, max(_LEAST_WINDOW_BLOCKS, _WINDOW_BLOCKS * supply.drawn_tokens // total))
        for supply in supplies
    ]
    return map(operator.itemgetter(1), heapq.merge(*streams, key=operator.itemgetter(0)))


def _timed(supply: SourceTokens, seed: int, window_blocks: int) -> Iterator[tuple[float, Document]]:
    prefixes = [Prefix(prefix) for prefix in supply.prefixes]
    blocks = np.concatenate([_blocks(number, prefix) for number, prefix in enumerate(prefixes)])
    drawn = 0
    for epoch in itertools.count():
        order = blocks[np.argsort(scramble(seed_of(seed, supply.identity, epoch), len(blocks)))]
        for start in range(0, len(order), window_blocks):
            window = _read(
                prefixes, [_Block(*block) for block in order[start : start + window_blocks].tolist()], supply
            )
            for position in np.argsort(scramble(seed_of(seed, supply.identity, epoch, start), len(window))).tolist():
                length = len(window[position].ids)
                yield (drawn + length / 2) / supply.drawn_tokens, window[position]
                drawn += length
                if drawn >= supply.drawn_tokens:
                    return
            del window


def _blocks(number: int, prefix: Prefix) -> np.ndarray:
    rows, offset = [], 0
    for start in range(0, prefix.index.sequences, _INDEX_STEP):
        lengths = prefix.index.lengths(start, min(start + _INDEX_STEP, prefix.index.sequences))
        offsets = np.cumsum(lengths) - lengths + offset
        new = (np.diff(offsets // _BLOCK_TOKENS, prepend=-1) > 0) | (np.arange(len(lengths)) % _BLOCK_DOCUMENTS == 0)
        firsts = np.flatnonzero(new)
        lasts = np.append(firsts[1:], len(lengths))
        rows.append(np.column_stack([np.full(len(firsts), number), firsts + start, lasts + start, offsets[firsts]]))
        offset += int(lengths.sum())
    return np.concatenate(rows)


def _read(prefixes: list[Prefix], blocks: list[_Block], supply: SourceTokens) -> list[Document]:
    before = list(itertools.accumulate((prefix.index.sequences for prefix in prefixes), initial=0))

    def documents(block: _Block) -> list[Document]:
        prefix = prefixes[block.prefix]
        bounds = [0, *np.cumsum(prefix.index.lengths(block.first, block.last)).tolist()]
        ids, mask, *_ = prefix.read(block.offset_tokens, block.offset_tokens + bounds[-1])
        return [
            Document(ids[a:b], None if mask is None else mask[a:b], supply.eod_id, supply.name, number)
            for number, (a, b) in enumerate(itertools.pairwise(bounds), before[block.prefix] + block.first)
        ]

    if prefixes[0].folder.is_local:
        return [document for block in blocks for document in documents(block)]
    with ThreadPoolExecutor(16) as pool:
        return list(itertools.chain.from_iterable(pool.map(documents, blocks)))
