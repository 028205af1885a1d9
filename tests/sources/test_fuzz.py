"""Our own parsers on mangled bytes: the right answer or a clear error, and never a huge allocation."""

import contextlib
import io
import json
import os
import tracemalloc
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import jsonl
from tokenblend import BlendFileError
from tokenblend.documents.records import parse_records, plain_texts, split_lines
from tokenblend.errors import DamagedChunk, DataError
from tokenblend.formats import llmc, llmq, megatron
from tokenblend.fs.folder import Folder
from tokenblend.sources.files import InputFile
from tokenblend.sources.readers import json_values
from tokenblend.sources.readers import jsonl as jsonl_reader
from tokenblend.sources.readers.detect import probe, reader_for
from tokenblend.sources.readers.streams import OVERSIZED, zstd
from tokenblend.sources.segments import OpenFile, strands_of
from tokenblend.spec.loading import load_spec
from tokenblend.store.chunks import Tally, build_chunk, chunk_name, read_chunk, read_index, write_chunk
from tokenblend.store.options import Reading

bounded = settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", 200)))


@st.composite
def mangled(draw, original, within=None):
    data = bytearray(original)
    for _ in range(draw(st.integers(0, 3))):
        at = draw(st.integers(0, (within or len(data)) - 1))
        patch = draw(
            st.binary(min_size=1, max_size=4)
            | st.sampled_from([b"\xff" * 8, b"\xff\xff\xff\x7f", b"\0" * 8, b'"', b"\n", b"[", b": "])
        )
        data[at : at + len(patch)] = patch
    return bytes(data[: draw(st.none() | st.integers(0, len(data)))])


@contextlib.contextmanager
def calmly(error=DataError, most_bytes=8e6):
    tracemalloc.start()
    try:
        with contextlib.suppress(error):
            yield
        assert tracemalloc.get_traced_memory()[1] < most_bytes
    finally:
        tracemalloc.stop()


def index_bytes():
    megatron.write_document_index(file := io.BytesIO(), "<u2", np.array([3, 0, 4, 6], np.int32))
    return file.getvalue()


@bounded
@given(mangled(index_bytes()))
def test_a_megatron_index(data):
    with calmly():
        index = megatron.Index.open("a.idx", lambda start, end: data[start:end], len(data))
        index.check(26)
        offsets = np.concatenate(list(index.offset_blocks()))
        assert offsets[0] == 0 and offsets[-1] * index.token_bytes == 26 and (np.diff(offsets) >= 0).all()


LLMQ_FILE = (b"BIN.TOK\n" + np.array([2, 4, 9, 100, 1], "<i4").tobytes()).ljust(1024, b"\0") + bytes(38)


@pytest.mark.parametrize(
    ("format", "original"),
    [(llmc, llmc.header(llmc.VARIANTS["gpt2"], 9) + bytes(18)), (llmq, LLMQ_FILE)],
    ids=["llmc", "llmq"],
)
@bounded
@given(st.data())
def test_a_shard_header(format, original, data):
    content = data.draw(mangled(original, within=28))
    with calmly():
        tokens, stretches = format.read("a.bin", io.BytesIO(content), len(content))
        assert sum(len(stretch.ids) for stretch in stretches) == tokens


@bounded
@given(st.data())
def test_a_chunk(tmp_path_factory, data):
    folder = Folder(str(tmp_path_factory.getbasetemp() / "fuzzed-chunks"))
    write_chunk(folder, "key", chunk := build_chunk([b"ab", b"cdef"], None, "<u2", "tokenizers", Tally()))
    folder.write(chunk_name("key"), data.draw(mangled(folder.read(chunk_name("key")))), durable=False)
    with calmly(DamagedChunk):
        assert read_index(folder, "key") == chunk.index
        assert read_chunk(folder, "key").ids.tobytes() == b"abcdef"


def segments(data, name="a.jsonl", format=None):
    file, stream = InputFile(name, name, len(data), ""), io.BytesIO(data)
    reading = Reading(("text",), "tools", format, None, "file", 0, False, True)
    opened = OpenFile(file, stream, layout := probe(file, stream, reading), reading)
    return [
        segment.load() for strand in strands_of(file, layout) for segment in reader_for(layout).segments(opened, strand)
    ]


@bounded
@given(st.lists(st.integers(0, 40), max_size=20), st.booleans())
def test_line_splitting_loses_and_repeats_nothing(lengths, final_newline):
    lines = [b"x" * length + b"\n" for length in lengths] + [b"" if final_newline else b"last"]
    small = {"CHUNK_BYTES": 8, "MAX_RECORD_BYTES": 30}
    with mock.patch.multiple(jsonl_reader, **small), mock.patch.multiple("tokenblend.sources.segments", **small):
        plain, compressed = (list(filter(None, segments(save(b"".join(lines))))) for save in (bytes, zstd.compress))
    assert b"".join(plain) == b"".join(OVERSIZED if len(line) > 30 else line for line in lines)
    assert plain == compressed


@bounded
@given(
    st.lists(st.dictionaries(st.text(max_size=3), st.text() | st.integers() | st.lists(st.none() | st.booleans()))),
    st.sampled_from([None, 1]),
)
def test_a_json_array_gives_its_records_wherever_the_buffer_ends(rows, indent):
    with mock.patch.object(json_values, "CHUNK_BYTES", 24):
        data = b"".join(segments(json.dumps(rows, indent=indent).encode(), "a.json"))
    assert [json.loads(line) for line in split_lines(data)] == rows


ROWS = [{"text": "one é", "n": [1, {"a": None}]}, {"text": 'two "2"'}]


@pytest.mark.parametrize(
    ("name", "original"),
    [
        ("a.jsonl", jsonl(ROWS)),
        ("a.json", json.dumps(ROWS, indent=1).encode()),
        ("a.csv", b'n,text\n1,"a ""b""\nc"\n2,d\n'),
        ("a.jsonl.zst", zstd.compress(jsonl(ROWS))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@bounded
@given(st.data())
def test_a_text_file(name, original, data):
    content = data.draw(mangled(original))
    with calmly():
        for segment in segments(content, name):
            lines, tally = split_lines(segment), Tally()
            records = parse_records(lines, segment.endswith(b"\n"), ("text",), tally)
            assert len(records) + len(tally.bad) <= len(lines)
            if (quickly := plain_texts(segment, "text")) is not None and not tally.bad:
                assert quickly == [record["text"] for record in records.values()]


BLEND = b"""tokenizer: a/b
output_dir: out
outputs: [llmq]
validation: {tokens: 1M}
sources:
- {path: [a], weight: 1}
- {name: n, hf_dataset: c/d, weight: 2}
"""


@bounded
@given(mangled(BLEND))
def test_a_blend_file(tmp_path_factory, data):
    (path := tmp_path_factory.getbasetemp() / "fuzzed.yaml").write_bytes(data)
    with contextlib.suppress(BlendFileError):
        assert load_spec(path).sources
