"""What the Parquet formats share: packing documents into rows, and writing and opening the files."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from tokenblend.arrays import bounds_of
from tokenblend.errors import DataError
from tokenblend.export.batches import Batch, Export, Rows, regroup
from tokenblend.export.formats.format import Size, least_kept_share
from tokenblend.export.formats.parquet_writer import write_parquet
from tokenblend.export.rows import best_fit
from tokenblend.export.sharding import ShardExtent, ShardRule
from tokenblend.fs.checksums import sum_of_stream
from tokenblend.hashing import scramble, seed_of
from tokenblend.limits import LIMITS
from tokenblend.store.exports import Shard
from tokenblend.store.manifest import SourceRecord

_ROW_GROUP_ROWS = 500
"""Megatron-Bridge reads a whole row group to get one row."""

_LEAST_ROW_GROUP_TOKENS = 1 << 18
"""Each row group has its own dictionary of ids, which fewer would not repay."""

_BYTES_PER_TOKEN = 2

_LEAST_SHARE = 0.25
"""Of the usual size. Text made of only 25 different words still took 0.6 bytes a token."""

_LEAST_VARIED_TOKENS = 100_000
"""A smaller source repeats within a page of Parquet, and so compresses far better."""


def parquet_size(source: SourceRecord) -> Size:
    usual = source.supplied_tokens * _BYTES_PER_TOKEN
    variety = min(1, source.counts.tokens / _LEAST_VARIED_TOKENS) ** 2
    return Size(usual * least_kept_share(source) * _LEAST_SHARE * variety, usual)


def parquet_shard_rule(seq_length: int = 0) -> ShardRule:
    """A file has 64 groups of documents. A group fits in memory, and fills at least 64 rows of `seq_length`."""
    group_tokens = max(LIMITS.packing_tokens, 64 * seq_length)
    return ShardRule(group_tokens, splits_documents=False, repeats=LIMITS.packings_per_file)


def packed_rows(
    export: Export,
    extent: ShardExtent,
    rule: ShardRule,
    batches: Iterable[Batch],
    seq_length: int,
    unused: int = 0,
    multiple: int = 1,
) -> Iterator[Rows]:
    """Pack each group into rows of `seq_length` positions, longest document first, and count how well they are filled.

    A document takes its length less `unused` positions, rounded up to a `multiple`.
    """

    def positions(length: int) -> int:
        return -(-(length - unused) // multiple) * multiple

    for number, group in enumerate(regroup(batches, rule.tokens), extent.number * rule.repeats):
        longest_first, rows = best_fit(group.lengths, positions, seq_length)
        count = int(rows.max()) + 1
        export.counts.update(positions=count * seq_length, filled_positions=len(group.ids) - unused * len(group))
        # Packing sorted them by length, and with it often by source.
        rows = np.argsort(np.argsort(scramble(seed_of(export.seed, export.split, number), count)))[rows]
        yield Rows(group.take(longest_first[np.argsort(rows, kind="stable")]), bounds_of(np.bincount(rows)))


def token_column(rows: Rows, values: NDArray[np.integer] | pa.Array) -> pa.ListArray:
    """Make a column of lists from one value for each token of the rows."""
    return pa.ListArray.from_arrays(rows.batch.bounds[rows.bounds].astype(np.int32), values)


def document_column(rows: Rows, values: NDArray[np.integer] | pa.Array) -> pa.ListArray:
    """Make a column of lists from one value for each document of the rows."""
    return pa.ListArray.from_arrays(rows.bounds.astype(np.int32), values)


def write_tables(export: Export, name: str, tables: Iterable[pa.Table], schema: pa.Schema) -> Shard:
    tokens = 0

    def row_groups() -> Iterator[pa.RecordBatch]:
        nonlocal tokens
        for table in tables:
            table_tokens = sum(len(chunk.values) for chunk in table["input_ids"].chunks)
            tokens += table_tokens
            yield from table.to_batches(max(_ROW_GROUP_ROWS, len(table) * _LEAST_ROW_GROUP_TOKENS // table_tokens))

    with export.folder.writing(name) as file:
        write_parquet(file, row_groups(), schema)
        return Shard(name, export.split, tokens, sum_of_stream(file))


def has_columns(file: IO[bytes], *names: str) -> bool:
    """Tell whether a file is intact Parquet with these columns."""
    try:
        return file.read(4) == b"PAR1" and set(names) <= set(pq.read_schema(file).names)
    except (pa.ArrowException, OSError):
        return False


@contextlib.contextmanager
def _naming_damage(path: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, ValueError) as error:
        raise DataError(f"{path} is not a Parquet file of tokens, or is damaged: {error}") from None


def read_rows(path: str, file: IO[bytes], columns: list[str]) -> tuple[int, Iterator[list[NDArray[np.integer]]]]:
    """Give a file's token count, and each row's arrays for those of `columns` that the file has."""
    with _naming_damage(path):
        parquet = pq.ParquetFile(file)
        ids = [column.path.partition(".")[0] for column in parquet.schema].index("input_ids")
    present = [name for name in columns if name in parquet.schema_arrow.names]

    def rows() -> Iterator[list[NDArray[np.integer]]]:
        with _naming_damage(path):
            for batch in parquet.iter_batches(64, columns=present):
                for cells in zip(*(batch[name] for name in present), strict=True):
                    yield [cell.values.to_numpy(zero_copy_only=False) for cell in cells]

    groups = (parquet.metadata.row_group(number) for number in range(parquet.num_row_groups))
    return sum(group.column(ids).num_values for group in groups), rows()
