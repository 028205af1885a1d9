"""Inputs whose shape would take much memory. The limits are made small here; benchmarks/memory.py has them whole."""

import io
import json

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

from support import SMOL, expected_ids, ids_of, jsonl, texts, texts_of
from tokenblend.limits import LIMITS
from tokenblend.sources.readers import table_segments
from tokenblend.sources.readers.table_segments import row_bytes

BY_LENGTH = sorted([*texts(300, words=3), *texts(40, "long", words=900)], key=len)


def table_file(project, name, column, write=pq.write_table, **options):
    write(pa.table({"text": column, "n": range(len(column))}), sink := io.BytesIO(), **options)
    return project.write(name, sink.getvalue())


def bad_records(project):
    listed = map(json.loads, (project.out / "bad_records.jsonl").read_text().splitlines())
    return {one["line"]: one["reason"] for one in listed}


def chunks(project):
    return {file.name: file.read_bytes() for file in project.store.glob("**/chunks/**/*") if file.is_file()}


@pytest.mark.parametrize("write", [pq.write_table, feather.write_feather])
def test_a_large_segment_gives_the_same_chunk_in_blocks(project, monkeypatch, write):
    pairs = [None if n % 50 == 7 else text for n, text in enumerate(BY_LENGTH)]
    keys = {"prompt_field": "n", "response_field": "text", "where": "n != 305"}
    whole, in_blocks = project.another("whole"), project.another("blocks")
    whole.source({"path": table_file(whole, "a.bin", pairs, write), **keys})
    for name in ("held_table_bytes", "table_slice_bytes"):
        monkeypatch.setattr(LIMITS, name, 3000)
    for name in ("line_group_bytes", "large_segment_bytes", "tokenized_at_once_chars", "large_arrow_batch_bytes"):
        monkeypatch.setattr(LIMITS, name, 5000)
    source = in_blocks.source({"path": table_file(in_blocks, "a.bin", pairs, write), **keys})
    assert source.dropped == {"empty": 7, "filtered": 1}
    assert chunks(in_blocks) == chunks(whole) != {}


def test_bad_records_keep_their_lines_across_blocks(project, monkeypatch):
    for name in ("line_group_bytes", "large_segment_bytes"):
        monkeypatch.setattr(LIMITS, name, 2000)
    documents = texts(100)
    path = project.write("a.jsonl", jsonl(documents[:80]) + b"oops\n" + jsonl(documents[80:]))
    assert ids_of(project.source(path, max_bad_fraction=0.1)) == expected_ids(documents)
    assert list(bad_records(project)) == [81]


def test_a_dictionary_is_decoded_a_few_rows_at_a_time_and_refused_past_the_limit(project, monkeypatch):
    column = pa.DictionaryArray.from_arrays(pa.array([0] * 300 + [1] * 60_000), ["a", "word " * 1_000_000])
    path, sizes, add = table_file(project, "a.parquet", column, store_schema=False), [], table_segments.SegmentRows.add
    monkeypatch.setattr(LIMITS, "parquet_batch_bytes", 16 << 20)
    monkeypatch.setattr(LIMITS, "table_segment_bytes", 10 << 20)
    monkeypatch.setattr(table_segments.SegmentRows, "add", lambda rows, one: sizes.append(one.nbytes) or add(rows, one))
    assert "they hold over 10 MiB" in (error := project.error(path)) and "use_dictionary=False" in error
    assert max(sizes) < 16 << 20 and sum(sizes) < 32 << 20


def test_an_arrow_segment_ends_early_at_the_limit(project, monkeypatch):
    monkeypatch.setattr(LIMITS, "arrow_segment_bytes", 50_000)
    column = pa.array(BY_LENGTH).dictionary_encode()
    source = project.source(table_file(project, "a.arrow", column, feather.write_feather, chunksize=100))
    assert texts_of(source) == BY_LENGTH and source.chunks_tokenized >= sum(map(len, BY_LENGTH)) // 60_000 > 2


@pytest.mark.parametrize("compression", ["lz4", "zstd", "uncompressed"])
def test_a_large_arrow_batch_is_mapped_or_refused(project, monkeypatch, compression):
    monkeypatch.setattr(LIMITS, "large_arrow_batch_bytes", 100)
    monkeypatch.setattr(LIMITS, "arrow_batch_bytes", 100_000)
    path = table_file(project, "a.arrow", ["word " * 1000] * 21, feather.write_feather, compression=compression)
    if compression == "uncompressed":
        assert texts_of(project.source(path)) == ["word " * 1000] * 21
    else:
        assert "max_chunksize" in project.error(path)


def test_a_row_of_a_table_past_the_limit_is_bad(project, monkeypatch):
    monkeypatch.setattr(LIMITS, "table_slice_bytes", 500)
    monkeypatch.setattr(LIMITS, "record_bytes", 1000)
    path = table_file(project, "a.parquet", ["a", "b" * 2000, "c"])
    assert texts_of(project.source(path, max_bad_fraction=0.9)) == ["a", "c"]
    assert list(bad_records(project)) == [2]
    other_field = {"path": path, "content_template": "{{ n }}", "where": "text == 'a'"}
    assert "`where` reads a value of over" in project.error(other_field)


@pytest.mark.parametrize(
    "column",
    [
        pa.array(["ab", "x" * 9000, None], pa.string_view()),
        pa.array(["ab", "x" * 9000, None]).dictionary_encode(),
        pa.array(['"ab"', json.dumps("x" * 9000), None], pa.json_()),
        pa.RunEndEncodedArray.from_arrays([1, 2, 3], ["ab", "x" * 9000, None]),
        pa.array([[{"a": "ab"}], [{"a": "x" * 4500}] * 2, None]),
        pa.array([["a", "b"], ["x" * 4500] * 2, None], pa.list_(pa.dictionary(pa.int8(), pa.string()))),
        pa.array([["a", "b"], ["x" * 4500] * 2, None], pa.list_(pa.string(), 2)),
        pa.array([[("a", "b")], [("a", "x" * 9000)], None], pa.map_(pa.string(), pa.string())),
    ],
    ids=lambda column: str(column.type)[:16],
)
def test_a_row_is_measured_whatever_its_type(column):
    table = pa.table({"a": column})
    assert (row_bytes(table) // 1000).tolist() == [0, 9, 0]
    assert np.array_equal(row_bytes(table[1:]), row_bytes(table)[1:])


@pytest.mark.parametrize(
    ("row", "reason"), [('2,"open\n' + "3,more\n" * 900, "over the limit"), ("2" + "," * 200 + "\n", "separators")]
)
def test_a_csv_row_past_a_limit_fails_at_its_first_line(project, monkeypatch, row, reason):
    monkeypatch.setattr(LIMITS, "csv_row_chars", 1000)
    monkeypatch.setattr(LIMITS, "record_values", 100 if reason == "separators" else 1000)
    error = project.error(project.write("a.csv", f"id,text\n1,a\n{row}".encode()))
    assert "a.csv, line 3" in error and reason in error and "`quoted: false`" in error


def test_the_rows_after_a_long_csv_row_are_read(project, monkeypatch):
    monkeypatch.setattr(LIMITS, "csv_head_chars", 50)
    path = project.write("a.csv", b'id,text\n1,"' + b"long\n" * 20 + b'"\n2,b\n3\n4,' + b"c" * 60 + b"\n")
    assert texts_of(project.source(path, max_bad_fraction=0.5)) == ["long\n" * 20, "b", "c" * 60]
    assert list(bad_records(project)) == [24]


def test_values_are_counted_outside_texts(project, monkeypatch):
    monkeypatch.setattr(LIMITS, "record_values", 50)
    text, many = 'a,"[{\\' * 100, {"text": [[]] * 1000}
    assert texts_of(project.source(project.write("a.jsonl", [text, many]), max_bad_fraction=0.9)) == [text]
    assert "over 50 values" in bad_records(project)[2]
    monkeypatch.setattr(LIMITS, "chunk_bytes", 800)
    assert "records_field" in project.error(project.write("a.json", msgspec.json.encode([many])))


def test_a_conversation_past_the_limit_is_bad(project, monkeypatch):
    monkeypatch.setattr(LIMITS, "conversation_chars", 2000)
    rows = [{"m": [{"role": role, "content": "Hi"} for role in ("user", "assistant") * n]} for n in (1, 50)]
    source = project.source(project.write("a.jsonl", rows), content_field="m", tokenizer=SMOL, max_bad_fraction=0.5)
    assert source.documents == 1 and "over 2,000 characters" in bad_records(project)[2]


def test_a_template_that_multiplies_its_records_fails(project, monkeypatch):
    monkeypatch.setattr(LIMITS, "rendered_chars", 50_000)
    source = {"path": project.write("a.jsonl", texts(50)), "content_template": "{{ text * 100 }}"}
    assert "the template makes over 50,000 characters" in project.error(source)


def test_a_text_of_too_many_tokens_is_bad(project, monkeypatch):
    monkeypatch.setattr(LIMITS, "fast_uncut_bytes", 800)
    monkeypatch.setattr(LIMITS, "document_tokens", 500)
    source = project.source(project.write("a.jsonl", ["a" + " a" * 499, "a" + " a" * 500]), max_bad_fraction=0.5)
    assert source.tokens == 501 and "over 500 tokens" in bad_records(project)[2]


def test_an_element_of_a_json_array_past_the_limit_fails(project, monkeypatch):
    monkeypatch.setattr(LIMITS, "chunk_bytes", 800)
    monkeypatch.setattr(LIMITS, "json_record_chars", 1000)
    fits, too_long = (project.write(f"{n}.json", msgspec.json.encode([{"text": "a" * n}])) for n in (980, 1200))
    assert texts_of(project.source(fits)) == ["a" * 980]
    assert "a record over 1,000 characters" in project.error(too_long)
