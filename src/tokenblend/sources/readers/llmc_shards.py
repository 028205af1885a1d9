"""Reads llm.c shards as a source. A segment holds the documents whose delimiter lies in its slot."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import IO

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenblend.errors import DataError
from tokenblend.limits import LIMITS
from tokenblend.sources.files import InputFile, read_bytes_between
from tokenblend.sources.opening import open_input
from tokenblend.sources.readers import llmc_header
from tokenblend.sources.segments import OpenFile, ReadRange, Segment, TokenRows, loaded

_NUMBERED = re.compile(r"(.*?)(\d+)(\D*)")


def link_shards(files: list[InputFile], max_shards: int | None, allows_gaps: bool = False) -> list[InputFile]:
    """Put shards in numeric order, and tell each which shards its last document may run into: none past a gap."""
    series: dict[tuple[str, str], list[tuple[int, InputFile]]] = defaultdict(list)
    for file in files:
        folder, _, name = file.url.rpartition("/")
        match = _NUMBERED.fullmatch(name)
        if match:
            series[f"{folder}/{match[1]}", match[3]].append((int(match[2]), file))
        else:
            series[file.url, ""].append((0, file))
    linked: list[InputFile] = []
    for numbered in series.values():
        room = None if max_shards is None else max_shards - len(linked)
        numbered = sorted(numbered, key=lambda pair: pair[0])[:room]
        for position, (number, file) in enumerate(numbered):
            continues = position > 0 and number == numbered[position - 1][0] + 1
            if position and not continues and not allows_gaps:
                raise DataError(
                    f"Shard number {numbered[position - 1][0] + 1} is missing before {file.shown}. Fetch it, or stop "
                    "before it with `max_shards`. To go on with what is there, add to the source:\n  incomplete: allow"
                )
            following = _following(numbered, position)
            linked.append(msgspec.structs.replace(file, companions=following, continues_a_shard=continues))
    return linked


def _following(numbered: list[tuple[int, InputFile]], position: int) -> tuple[InputFile, ...]:
    """Give the next shards, up to a gap, and only as many as the longest document could reach."""
    following: list[InputFile] = []
    for later in range(position + 1, len(numbered)):
        number, file = numbered[later]
        if number != numbered[later - 1][0] + 1 or sum(shard.size_bytes for shard in following) >= LIMITS.record_bytes:
            break
        following.append(file)
    return tuple(following)


def _header(opened: OpenFile, file: InputFile, stream: IO[bytes]) -> tuple[np.dtype[np.integer], int]:
    variant, tokens = llmc_header.parse_header(
        file.shown, read_bytes_between(stream, 0, llmc_header.HEADER_BYTES), file.size_bytes
    )
    if opened.reading.gpt2_implied and variant != llmc_header.VARIANTS["gpt2"]:
        raise DataError(f"{file.shown} has the Llama-3 header, which names no tokenizer. Add `tokenized_with`.")
    return np.dtype(variant.dtype), tokens


def _tokens(stream: IO[bytes], dtype: np.dtype[np.integer], start: int, stop: int) -> NDArray[np.integer]:
    first, last = (llmc_header.HEADER_BYTES + token * dtype.itemsize for token in (start, stop))
    data = read_bytes_between(stream, first, last)
    return np.frombuffer(data, dtype, len(data) // dtype.itemsize)


def read_ranges(opened: OpenFile) -> None:
    _header(opened, opened.file, opened.stream)


def segments(opened: OpenFile, read_range: ReadRange) -> Iterator[Segment]:
    dtype, tokens = _header(opened, opened.file, opened.stream)
    step = LIMITS.chunk_bytes // dtype.itemsize
    start, stop = min(read_range.start * step, tokens), min((read_range.start + 1) * step, tokens)
    ids = _tokens(opened.stream, dtype, start, stop)
    delimiters = np.flatnonzero(ids == opened.reading.delimiter_id)
    starts = delimiters + 1
    if start == 0 and len(ids) and not opened.file.continues_a_shard and ids[0] != opened.reading.delimiter_id:
        if not len(delimiters):
            raise DataError(
                f"{opened.file.shown} has no document delimiter (id {opened.reading.delimiter_id}) in its first "
                f"{len(ids):,} tokens. Check `tokenized_with`, or name the delimiter with `eod_token`."
            )
        starts = np.concatenate([[0], starts])  # the end of a document that began in a shard we were not given
    if len(starts):
        ids = np.concatenate([ids, *_until_delimiter(opened, stop)])
    ends = np.append(starts[1:] - 1, len(ids))[: len(starts)]
    yield loaded(TokenRows(ids, starts, ends), (stop - start) * dtype.itemsize, None)


def _until_delimiter(opened: OpenFile, start: int) -> Iterator[NDArray[np.integer]]:
    read_bytes, step = 0, 4096
    for file in (opened.file, *opened.file.companions):
        with open_input(file) as stream:
            dtype, tokens = _header(opened, file, stream)
            while start < tokens:
                ids = _tokens(stream, dtype, start, min(start + step, tokens))
                found = np.flatnonzero(ids == opened.reading.delimiter_id)
                if len(found):
                    yield ids[: found[0]]
                    return
                yield ids
                start, read_bytes, step = start + step, read_bytes + ids.nbytes, min(step * 4, 1 << 20)
                if read_bytes >= LIMITS.record_bytes:
                    raise DataError(
                        f"{file.shown} holds a document of over {LIMITS.record_bytes >> 20} MiB: no delimiter."
                    )
        start = 0
