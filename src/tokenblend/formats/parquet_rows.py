"""Groups documents into rows, and writes and opens the Parquet files that hold them."""

import bisect
import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from tokenblend.errors import DataError
from tokenblend.formats.documents import Document, Export
from tokenblend.fs.checksums import sum_of_stream
from tokenblend.hashing import scramble, seed_of
from tokenblend.store.exports import Shard

_WINDOW_TOKENS = 4 << 20
_WINDOWS_PER_FILE = 64
_ROW_GROUP_ROWS = 500
Row = list[Document]


def windows(documents: Iterable[Document], seq_length: int = 0) -> Iterator[list[Document]]:
    """Group consecutive documents into lists that fit in memory, and that fill at least 64 rows of `seq_length`."""
    window: list[Document] = []
    tokens = 0
    for document in documents:
        window.append(document)
        tokens += len(document.ids)
        if tokens >= max(_WINDOW_TOKENS, 64 * seq_length):
            yield window
            window, tokens = [], 0
    if window:
        yield window


def best_fit(documents: list[Document], seq_length: int, positions: Callable[[int], int]) -> list[Row]:
    """Pack documents, longest first, each into the fullest row with room. `positions` gives the room for a length."""
    rows: list[Row] = []
    rooms: list[tuple[int, int]] = []
    for document in sorted(documents, key=lambda one: -len(one.ids)):
        cost = positions(len(document.ids))
        place = bisect.bisect_left(rooms, (cost, 0))
        if place == len(rooms):
            room, number = seq_length, len(rows)
            rows.append([])
        else:
            room, number = rooms.pop(place)
        rows[number].append(document)
        bisect.insort(rooms, (room - cost, number))
    return rows


def packed_windows(
    export: Export, split: str, documents: Iterable[Document], seq_length: int, unused: int = 0, multiple: int = 1
) -> Iterator[list[Row]]:
    """Pack each window into rows of `seq_length` positions, and count how well they are filled.

    A document takes its length less `unused` positions, rounded up to a `multiple`.
    """
    for number, window in enumerate(windows(documents, seq_length)):
        rows = best_fit(window, seq_length, lambda length: -(-(length - unused) // multiple) * multiple)
        filled = sum(len(document.ids) - unused for document in window)
        export.counts.update(positions=len(rows) * seq_length, filled_positions=filled)
        # Packing sorted them by length, and with it often by source.
        yield [rows[place] for place in np.argsort(scramble(seed_of(export.seed, split, number), len(rows)))]


def token_column(rows: list[Row], values: NDArray[np.integer]) -> pa.ListArray:
    """Make a column of lists from one value for each token of the rows."""
    ends = np.cumsum([0, *(sum(len(document.ids) for document in row) for row in rows)], dtype=np.int32)
    return pa.ListArray.from_arrays(ends, values)


def write_tables(export: Export, split: str, tables: Iterable[pa.Table], schema: pa.Schema, name: str) -> None:
    """Write a table per window, and start a new file every 64. `name` has a `{}` for the file's number."""
    for number, group in itertools.groupby(enumerate(tables), lambda pair: pair[0] // _WINDOWS_PER_FILE):
        tokens = 0
        with export.folder.writing(name.format(number)) as file:
            with pq.ParquetWriter(file, schema, compression="zstd") as writer:
                for _, table in group:
                    writer.write_table(table, _ROW_GROUP_ROWS)
                    tokens += sum(len(chunk.values) for chunk in table["input_ids"].chunks)
            export.shards.append(Shard(name.format(number), split, tokens, sum_of_stream(file)))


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
