"""How many bytes an export takes, told before it is written."""

from collections.abc import Iterable
from typing import NamedTuple

from tokenblend.export.rows import overlong_of
from tokenblend.spec.outputs import ExportOptions, HfOutput, LlmcOutput, LlmqOutput, PackedParquetOutput
from tokenblend.store.manifest import SourceRecord

_PARQUET_BYTES_PER_TOKEN = 2

_LEAST_PARQUET_SHARE = 0.25
"""Of the usual size. Text made of only 25 different words still took 0.6 bytes a token."""

_LEAST_KEPT_SHARE = 0.05
"""Of conversations. Those that are longer than a row are cut or dropped."""

_LEAST_VARIED_TOKENS = 100_000
"""A smaller source repeats within a page of Parquet, and so compresses far better."""


class Size(NamedTuple):
    """In bytes. A run is refused if `least` does not fit, and warned if `usual` does not."""

    least: float = 0
    usual: float = 0

    def less(self, held_bytes: int) -> "Size":
        return Size(max(0, self.least - held_bytes), max(0, self.usual - held_bytes))


def total(sizes: Iterable[Size]) -> Size:
    return Size(*map(sum, zip(*sizes, strict=True)))


def size_of_tokens(options: ExportOptions, vocabulary_size: int, tokens: int) -> Size:
    """Give the size of an export of so many tokens, of which nothing else is known."""
    width = 2 if vocabulary_size <= 2**16 else 4
    match options:
        case HfOutput() | PackedParquetOutput():
            return Size(0, tokens * _PARQUET_BYTES_PER_TOKEN)
        case LlmqOutput(pad_to=pad_to):
            return Size(0 if pad_to else tokens * 4, tokens * 4)
        case LlmcOutput(header=header):  # a document that starts with the delimiter loses its end token
            usual = tokens * (4 if header == "llama3" else width)
            return Size(0.9 * usual, usual)
    return Size(tokens * width, tokens * width)


def size_of_source(options: ExportOptions, vocabulary_size: int, source: SourceRecord) -> Size:
    """Give what a merged source's training documents add to an export."""
    if not source.counts.tokens:
        return Size()
    epochs = source.supplied_tokens / source.counts.tokens
    # Bin k counts the lengths from 2**k. Rows take no document of one token.
    bins = [(2**k, count) for part in source.train for k, count in enumerate(part.length_histogram) if k]
    least_kept = 1 if overlong_of(source) == "split" else _LEAST_KEPT_SHARE
    match options:
        case LlmqOutput(pad_to=int(row_tokens)):
            once = 4 * max(row_tokens * sum(count for _, count in bins), source.counts.tokens)
            return Size(once * int(epochs) * least_kept, once * epochs)
        case HfOutput() | PackedParquetOutput():
            usual = source.supplied_tokens * _PARQUET_BYTES_PER_TOKEN
            variety = min(1, source.counts.tokens / _LEAST_VARIED_TOKENS) ** 2
            return Size(usual * least_kept * _LEAST_PARQUET_SHARE * variety, usual)
    return size_of_tokens(options, vocabulary_size, source.supplied_tokens)
