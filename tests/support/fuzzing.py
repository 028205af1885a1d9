"""Mangles bytes for the fuzz tests, and bounds what a parser may do with them."""

import contextlib
import os
import tracemalloc

from hypothesis import settings
from hypothesis import strategies as st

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
def may_refuse(error, content, original, most_bytes=8e6):
    """Allow `error` only if `content` really was mangled, and a large allocation never."""
    tracemalloc.start()
    try:
        with contextlib.suppress(*([] if content == original else [error])):
            yield
        assert tracemalloc.get_traced_memory()[1] < most_bytes
    finally:
        tracemalloc.stop()
