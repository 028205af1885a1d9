"""A chunk: read rightly when intact, and rightly or not at all when mangled."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from support.fuzzing import bounded, mangled, may_refuse
from tokenblend.errors import DamagedChunk
from tokenblend.fs.folder import Folder
from tokenblend.store.chunks import Tally, build_chunk, chunk_name, read_chunk, read_index, write_chunk


@bounded
@given(st.data())
def test_a_chunk(tmp_path_factory, data):
    folder = Folder(str(tmp_path_factory.getbasetemp() / "fuzzed-chunks"))
    write_chunk(
        folder,
        "key",
        chunk := build_chunk([b"ab", b"cdef"], None, "<u2", "tokenizers", Tally(), [0, 1], np.array([7, 8], np.uint64)),
    )
    original = folder.read(chunk_name("key"))
    for content in (original, data.draw(mangled(original))):
        folder.write(chunk_name("key"), content, durable=False)
        with may_refuse(DamagedChunk, content, original):
            assert read_index(folder, "key") == chunk.index
            assert read_chunk(folder, "key").ids.tobytes() == b"abcdef"
