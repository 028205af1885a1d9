"""Reads Megatron .bin/.idx pairs as a source. A segment holds the documents that start in its slot."""

import contextlib
import functools
import itertools
from collections.abc import Iterator

import msgspec
import numpy as np

from tokenblend.errors import DataError
from tokenblend.limits import LIMITS
from tokenblend.sources.files import InputFile, read_bytes_between
from tokenblend.sources.opening import open_input
from tokenblend.sources.segments import OpenFile, ReadRange, Segment, TokenRows, loaded, slot_count
from tokenblend.store.prefixes import Index


def pair_prefixes(files: list[InputFile]) -> list[InputFile]:
    by_url = {file.url: file for file in files}
    for file in files:
        prefix, suffix = file.url[:-4], file.url[-4:]
        if (other := {".bin": ".idx", ".idx": ".bin"}.get(suffix)) and prefix + other not in by_url:
            raise DataError(f"{file.shown} has no {other} beside it. A Megatron dataset needs both.")
    bins = (file for file in files if file.url.endswith(".bin"))
    return [msgspec.structs.replace(file, companions=(by_url[file.url[:-4] + ".idx"],)) for file in bins]


@contextlib.contextmanager
def _index(opened: OpenFile) -> Iterator[Index]:
    [file] = opened.file.companions
    with open_input(file) as stream:
        yield Index.open(file.shown, functools.partial(read_bytes_between, stream), file.size_bytes)


def read_ranges(opened: OpenFile) -> tuple[ReadRange, ...]:
    slots, before = slot_count(opened.file), 0
    firsts: dict[int, int] = {}
    with _index(opened) as index:
        index.check(opened.file.size_bytes)
        for offsets in index.offset_blocks():
            starts_in = np.minimum(offsets[:-1] * index.token_bytes // LIMITS.chunk_bytes, slots - 1)
            for slot, first in zip(*np.unique(starts_in, return_index=True), strict=True):
                firsts.setdefault(int(slot), before + int(first))
            before += len(starts_in)
    bounds = itertools.pairwise([*firsts.items(), (slots, before)])
    return tuple(ReadRange(slot, end - slot, first=first, last=last) for (slot, first), (end, last) in bounds)


def segments(opened: OpenFile, read_range: ReadRange) -> Iterator[Segment]:
    with _index(opened) as index:
        offsets = index.document_offsets(read_range.first, read_range.last)
    data = read_bytes_between(opened.stream, int(offsets[0]) * index.token_bytes, int(offsets[-1]) * index.token_bytes)
    offsets -= offsets[0]
    yield loaded(TokenRows(np.frombuffer(data, index.dtype), offsets[:-1], offsets[1:]), len(data), read_range.first)
