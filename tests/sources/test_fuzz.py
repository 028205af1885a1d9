"""Our readers: the right records from intact files, and records or a clear error from mangled ones."""

import gzip
import io
import json
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import jsonl
from support.fuzzing import bounded, mangled, may_refuse
from tokenblend.documents.records import parse_records, plain_texts, split_lines
from tokenblend.errors import DataError
from tokenblend.limits import LIMITS
from tokenblend.sources.files import InputFile
from tokenblend.sources.read_loop import segments_of
from tokenblend.sources.readers.detect import probe
from tokenblend.sources.readers.streams import zstd
from tokenblend.sources.record_lines import OVERSIZED
from tokenblend.sources.segments import OpenFile
from tokenblend.store.chunks import Tally
from tokenblend.store.options import Reading

VALUES = st.text() | st.integers() | st.lists(st.none() | st.booleans(), max_size=3)


def segments(data, name="a.jsonl", format=None):
    file, stream = InputFile(name, name, len(data), ""), io.BytesIO(data)
    reading = Reading(("text",), "tools", format, None, "file", 0, False, True, content_field="text")
    opened = OpenFile(file, stream, probe(file, stream, reading), reading)
    return [segment.load() for segment in segments_of(opened)]


@bounded
@given(st.lists(st.integers(0, 40), max_size=20), st.booleans())
def test_line_splitting_loses_and_repeats_nothing(lengths, final_newline):
    lines = [b"x" * length + b"\n" for length in lengths] + [b"" if final_newline else b"last"]
    with mock.patch.multiple(LIMITS, chunk_bytes=8, record_bytes=30):
        plain, compressed = (list(filter(None, segments(save(b"".join(lines))))) for save in (bytes, zstd.compress))
    assert b"".join(plain) == b"".join(OVERSIZED if len(line) > 30 else line for line in lines)
    assert plain == compressed


@bounded
@given(
    st.lists(st.dictionaries(st.text(max_size=3), VALUES, max_size=3), max_size=5),
    st.sampled_from([None, 1]),
)
def test_a_json_array_gives_its_records_wherever_the_buffer_ends(rows, indent):
    with mock.patch.object(LIMITS, "chunk_bytes", 24):
        data = b"".join(segments(json.dumps(rows, indent=indent).encode(), "a.json"))
    assert [json.loads(line) for line in split_lines(data)] == rows


ROWS = [{"text": "one é\n", "n": [1, {"a": None}]}, {"text": 'two "2"'}]
FILES = {
    "a.jsonl": jsonl(ROWS),
    "a.json": json.dumps(ROWS, indent=1).encode(),
    "a.csv": 'n,text\n1,"one é\n"\n2,"two ""2"""\n'.encode(),
    "utf16.jsonl": jsonl(ROWS).decode().encode("utf-16"),
    "a.jsonl.zst": zstd.compress(jsonl(ROWS)),
    "a.jsonl.gz": gzip.compress(jsonl(ROWS), mtime=0),
}


@pytest.mark.parametrize("name", FILES)
@bounded
@given(st.data())
def test_a_text_file(name, data):
    for content in (FILES[name], data.draw(mangled(FILES[name]))):
        with may_refuse(DataError, content, FILES[name]):
            found = []
            for segment in segments(content, name):
                lines, tally = split_lines(segment), Tally()
                records = parse_records(lines, segment.endswith(b"\n"), ("text",), tally)
                assert len(records) + len(tally.bad) <= len(lines)
                if (quickly := plain_texts(segment, "text")) is not None and not tally.bad:
                    assert quickly == [record["text"] for record in records.values()]
                found += [record.get("text") for record in records.values()]
            assert content != FILES[name] or found == [row["text"] for row in ROWS]
