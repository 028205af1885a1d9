"""Our own Parquet writer, against pyarrow's reader and its writer."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tokenblend.export.formats.parquet_writer import write_parquet

RANDOM = np.random.default_rng(0)


def lists(values, lengths):
    return pa.ListArray.from_arrays(np.cumsum([0, *lengths]).astype(np.int32), values)


def numbers(low, high, dtype=np.int32):
    return lambda count: RANDOM.integers(low, high, count, endpoint=True).astype(dtype)


VALUES = {
    "ones": numbers(1, 1, np.int8),
    "mask": numbers(0, 1, np.int8),
    "every_byte": numbers(-128, 127, np.int8),
    "one_past_a_byte": numbers(0, 256),
    "labels": numbers(-100, 20_000),
    "few_of_many": lambda count: numbers(0, 3000)(count) * 80 - 100,
    "two_far_apart": lambda count: numbers(0, 1)(count) * 200_000,
    "as_many_as_two_bytes_count": lambda count: (np.arange(count) % 65_536 * 3).astype(np.int32),
    "one_more": lambda count: (np.arange(count) % 65_537).astype(np.int32),
    "extremes": numbers(-(2**31), 2**31 - 1),
    "logprobs": lambda count: -RANDOM.random(count, np.float32),
    "texts": lambda count: pa.array(["", "a", "été", "x" * 200]).take(numbers(0, 3)(count)),
}
ROWS = {
    "one_token": [1],
    "short": RANDOM.integers(1, 10, 90).tolist(),
    "varints_and_pages": [63, 64, 65, 1, 1, 8191, 8192, 8193, 270_000, 1, 5, 100],
}


def written(groups, schema):
    write_parquet(file := io.BytesIO(), groups, schema)
    return pq.ParquetFile(file)


@pytest.mark.parametrize("lengths", ROWS.values(), ids=ROWS)
@pytest.mark.parametrize("group_rows", [5, 500])
def test_pyarrow_reads_what_was_written(lengths, group_rows):
    columns = {}
    for name, values in VALUES.items():
        columns[f"{name}_a_row"] = values(len(lengths))
        columns[name] = columns[f"{name}_again"] = lists(values(sum(lengths)), lengths)
    for name, top_k in (("labels", 1), ("mask", 2), ("logprobs", 3)):
        columns[f"top_{name}"] = lists(
            pa.FixedSizeListArray.from_arrays(VALUES[name](sum(lengths) * top_k), top_k), lengths
        )
    table = pa.table(columns)

    ours = written(table.to_batches(group_rows), table.schema)

    assert ours.read().equals(table)
    assert pa.Table.from_batches(ours.iter_batches(7)).equals(table)
    assert ours.read_row_group(ours.num_row_groups - 1).equals(table[(len(table) - 1) // group_rows * group_rows :])
    pq.write_table(table[:1], theirs := io.BytesIO())
    assert ours.schema.equals(pq.ParquetFile(theirs).schema)


def test_ids_take_less_room_than_from_pyarrow():
    ids = (RANDOM.zipf(1.2, 1 << 19) % 128_000).astype(np.int32)
    table = pa.table({"input_ids": lists(ids, [2048] * 256)})
    write_parquet(ours := io.BytesIO(), table.to_batches(), table.schema)
    pq.write_table(table, theirs := io.BytesIO(), compression="zstd", use_dictionary=False)
    assert ours.tell() < theirs.tell()


def test_a_file_may_have_no_rows():
    schema = pa.schema({"input_ids": pa.list_(pa.int32())})
    assert written([], schema).read().equals(schema.empty_table())


@pytest.mark.parametrize("rows", [[[1], []], [[1], None], [[1, None]]])
def test_what_it_cannot_write_is_refused(rows):
    batch = pa.record_batch({"input_ids": pa.array(rows, pa.list_(pa.int32()))})
    with pytest.raises(ValueError, match="cannot be written"):
        written([batch], batch.schema)
