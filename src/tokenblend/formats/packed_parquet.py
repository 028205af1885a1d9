"""Megatron-Bridge's packed fine-tuning format: a Parquet row per pack.

    input_ids     list<int32>  examples end to end
    loss_mask     list<int8>   entry i decides the loss on predicting token i + 1
    seq_start_id  list<int32>  where each example starts

The collator drops each example's last position, so a pack holds examples whose lengths less one fit the sequence.
"""

import bisect
import itertools
from collections.abc import Iterable, Iterator
from typing import IO, TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tokenblend.errors import DataError
from tokenblend.formats.documents import Document, Export, target_mask
from tokenblend.fs.checksums import sum_of_stream
from tokenblend.hashing import scramble, seed_of
from tokenblend.store.exports import Shard

if TYPE_CHECKING:
    from tokenblend.spec.outputs import PackedParquetOutput, Trainer

CARRIES_MASKS = True
_SCHEMA = pa.schema(
    {"input_ids": pa.list_(pa.int32()), "loss_mask": pa.list_(pa.int8()), "seq_start_id": pa.list_(pa.int32())}
)
_WINDOW_TOKENS = 4 << 20
_WINDOWS_PER_FILE = 64
_ROW_GROUP_PACKS = 500
Pack = list[Document]


def best_fit(documents: list[Document], seq_length: int) -> list[Pack]:
    """Longest first, each into the fullest pack that has room."""
    packs: list[Pack] = []
    rooms: list[tuple[int, int]] = []
    for document in sorted(documents, key=lambda one: -len(one.ids)):
        cost = len(document.ids) - 1
        position = bisect.bisect_left(rooms, (cost, 0))
        if position == len(rooms):
            room, number = seq_length, len(packs)
            packs.append([])
        else:
            room, number = rooms.pop(position)
        packs[number].append(document)
        bisect.insort(rooms, (room - cost, number))
    return packs


def _windows(export: Export, documents: Iterable[Document], seq_length: int) -> Iterator[list[Document]]:
    window: list[Document] = []
    tokens = 0
    for fitted in filter(None, (export.fit(document, seq_length + 1) for document in documents)):
        window.append(fitted)
        tokens += len(fitted.ids)
        if tokens >= max(_WINDOW_TOKENS, 64 * seq_length):
            yield window
            window, tokens = [], 0
    if window:
        yield window


def _table(packs: list[Pack]) -> pa.Table:
    examples = [example for pack in packs for example in pack]
    ends = np.cumsum([0, *(sum(len(example.ids) for example in pack) for pack in packs)], dtype=np.int32)
    ids = np.concatenate([example.ids for example in examples], dtype=np.int32)
    mask = np.concatenate([target_mask(example) for example in examples]).view(np.int8)
    starts = [list(itertools.accumulate((len(example.ids) for example in pack[:-1]), initial=0)) for pack in packs]
    return pa.table([pa.ListArray.from_arrays(ends, ids), pa.ListArray.from_arrays(ends, mask), starts], schema=_SCHEMA)


def write(export: Export, options: "PackedParquetOutput", split: str, documents: Iterable[Document]) -> None:
    seq_length = options.seq_length or 0
    windows = enumerate(_windows(export, documents, seq_length))
    for number, group in itertools.groupby(windows, lambda pair: pair[0] // _WINDOWS_PER_FILE):
        name, tokens = f"{split}-{number:03d}.idx.parquet", 0
        with export.folder.writing(name) as file:
            with pq.ParquetWriter(file, _SCHEMA, compression="zstd") as writer:
                for window_number, window in group:
                    packs = best_fit(window, seq_length)
                    # Packing sorted them by length, and with it often by source.
                    order = np.argsort(scramble(seed_of(export.seed, split, window_number), len(packs)))
                    writer.write_table(_table([packs[position] for position in order]), _ROW_GROUP_PACKS)
                    window_tokens = sum(len(example.ids) for example in window)
                    tokens += window_tokens
                    export.counts.update(
                        positions=len(packs) * seq_length, filled_positions=window_tokens - len(window)
                    )
            export.shards.append(Shard(name, split, tokens, sum_of_stream(file)))


def read(path: str, file: IO[bytes], size_bytes: int) -> tuple[int, Iterator[Document]]:
    """The token count, and each example, with the mask moved back onto the tokens that are trained."""
    try:
        parquet = pq.ParquetFile(file)
        column = parquet.schema_arrow.names.index("input_ids")
    except (pa.ArrowException, OSError, ValueError) as error:
        raise DataError(f"{path} is not a packed Parquet file, or is cut off: {error}") from None

    def examples() -> Iterator[Document]:
        for batch in parquet.iter_batches(64, columns=_SCHEMA.names):
            for ids, mask, starts in zip(*batch.columns, strict=True):
                unshifted = np.roll(mask.values.to_numpy().astype(np.uint8), 1)
                cuts = starts.as_py()[1:]
                yield from map(Document, np.split(ids.values.to_numpy(), cuts), np.split(unshifted, cuts))

    return sum(
        parquet.metadata.row_group(n).column(column).num_values for n in range(parquet.num_row_groups)
    ), examples()


def trainer_arguments(options: "PackedParquetOutput", folder: str, shards: list[Shard]) -> list[str]:
    valid = [f"packed_val_data_path={folder}/valid-*.idx.parquet"] if any(s.split == "valid" for s in shards) else []
    return [
        f"packed_sequence_size={options.seq_length}",
        f"packed_train_data_path={folder}/train-*.idx.parquet",
        *valid,
    ]


def problems(options: "PackedParquetOutput", trainer: "Trainer", shards: list[Shard]) -> Iterator[str]:
    if trainer.seq_length and (options.seq_length or 0) > trainer.seq_length:
        yield (
            f"Packs of {options.seq_length:,} do not fit `trainer.seq_length`, and Megatron-Bridge does not cut "
            "them. Make them equal."
        )
    if trainer.batch_size != 1:
        yield "Megatron-Bridge takes packs only with a micro batch of 1. Set `trainer.batch_size: 1`."
