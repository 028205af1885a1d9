"""Token files: read rightly when intact, and consistently or not at all when mangled."""

import io
import struct

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from support.fuzzing import bounded, mangled, may_refuse
from tokenblend.errors import DataError
from tokenblend.export.formats import llmc, llmq
from tokenblend.store import prefixes as megatron

INDEX = struct.pack("<9sQBQQ4i4q5q", b"MMIDIDX\0\0", 1, 8, 4, 5, 3, 0, 4, 6, 0, 6, 6, 14, 0, 1, 2, 3, 4)
IDS = np.arange(1, 10)
LLMC = np.array([20240520, 1, 9], "<i4").tobytes().ljust(1024, b"\0") + IDS.astype("<u2").tobytes()
LLMQ_HEADER = (b"BIN.TOK\n" + np.array([2, 4, 9, 100, 1], "<i4").tobytes()).ljust(1024, b"\0")
LLMQ = LLMQ_HEADER + IDS.astype("<i4").tobytes() + bytes(2)


@bounded
@example(INDEX)
@given(mangled(INDEX))
def test_a_megatron_index(data):
    with may_refuse(DataError, data, INDEX):
        index = megatron.Index.open("a.idx", lambda start, end: data[start:end], len(data))
        index.check(26)
        offsets = np.concatenate(list(index.offset_blocks()))
        assert offsets[0] == 0 and offsets[-1] * index.token_bytes == 26 and (np.diff(offsets) >= 0).all()
        assert data != INDEX or offsets.tolist() == [0, 3, 3, 7, 13]


@pytest.mark.parametrize(("format", "original"), [(llmc, LLMC), (llmq, LLMQ)], ids=["llmc", "llmq"])
@bounded
@given(st.data())
def test_a_shard_header(format, original, data):
    for content in (original, data.draw(mangled(original, within=28))):
        with may_refuse(DataError, content, original):
            tokens, stretches = format.FORMAT.read("a.bin", io.BytesIO(content), len(content))
            ids = [id for stretch in stretches for id in stretch.ids.tolist()]
            assert len(ids) == tokens
            assert content != original or ids == IDS.tolist()
