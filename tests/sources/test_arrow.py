"""An Arrow stream's end marker is optional, and a stream that is cut off is still refused wherever that shows."""

import io

import pyarrow as pa
import pytest

from support import texts, texts_of

TEXTS = texts(60)


def unclosed(metadata=None):
    """Give a stream without its marker, and where its batches end."""
    table, sink, ends = pa.table({"text": TEXTS}, metadata=metadata), io.BytesIO(), []
    writer = pa.ipc.new_stream(sink, table.schema)
    for batch in table.to_batches(20):
        writer.write_batch(batch)
        ends.append(sink.tell())
    return sink.getvalue(), ends


WHOLE, ENDS = unclosed()
MARKER = b"\xff\xff\xff\xff\0\0\0\0"


def test_a_stream_may_end_without_its_marker(project):
    assert texts_of(project.source(project.write("a.arrow", WHOLE))) == TEXTS


DAMAGED = {
    **{f"{more} bytes into a message": WHOLE[: ENDS[1] + more] for more in (1, 4, 6, 8, 16, 400)},
    "in the schema": WHOLE[:16],
    "in the last batch": WHOLE[:-8],
    "in the marker": WHOLE + MARKER[:4],
    "zeros after a batch": WHOLE[: ENDS[0]].ljust(len(WHOLE), b"\0"),
    "zeros from within the last batch": WHOLE[:-400].ljust(len(WHOLE + MARKER), b"\0"),
    "zeros before the marker": WHOLE[: ENDS[0]].ljust(len(WHOLE), b"\0") + MARKER,
    "two streams in one file": (WHOLE + MARKER) * 2,
    "by datasets, between batches": unclosed({"huggingface": "{}"})[0],
}


@pytest.mark.parametrize("name", DAMAGED)
def test_a_stream_that_would_lose_rows_is_refused(project, name):
    assert "a.arrow is cut off" in project.error(project.write("a.arrow", DAMAGED[name]), max_bad_fraction=1)
