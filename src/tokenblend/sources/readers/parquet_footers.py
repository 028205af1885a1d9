"""Keeps Parquet footers, which can be larger than the one chunk that a sample takes of a file."""

import pyarrow as pa
import pyarrow.parquet as pq

from tokenblend.executors.dask_copies import is_left_to_driver
from tokenblend.fs.filesystems import is_local
from tokenblend.fs.folder import Folder
from tokenblend.hashing import checksum, key_of
from tokenblend.sources.segments import OpenFile

_MOST_IN_MEMORY = 8
_in_memory: dict[tuple[str, str], pq.FileMetaData] = {}


def footer_of(opened: OpenFile) -> pq.FileMetaData:
    """Give the file's footer. One from the Hub goes into the store, so that it is downloaded by one process only."""
    file = opened.file
    if is_local(file.url) and is_left_to_driver(file.url):  # the stamp is not this copy's
        return pq.read_metadata(opened.stream)
    if (footer := _in_memory.get((file.url, file.stamp))) is None:
        folder, name = opened.footers if file.on_hub else None, key_of(file.origin, file.stamp)
        if (footer := _stored(folder, name) if folder else None) is None:
            footer = pq.read_metadata(opened.stream)
            if folder:
                _store(folder, name, footer)
        if len(_in_memory) >= _MOST_IN_MEMORY:
            _in_memory.clear()
        _in_memory[file.url, file.stamp] = footer
    return footer


def _stored(folder: Folder, name: str) -> pq.FileMetaData | None:
    expected, _, packed = (folder.read_if_there(name) or b"").partition(b"\n")
    if expected != checksum(packed).encode():
        return None
    return pq.read_metadata(pa.BufferReader(pa.input_stream(pa.py_buffer(packed), "zstd").read()))


def _store(folder: Folder, name: str, footer: pq.FileMetaData) -> None:
    sink = pa.BufferOutputStream()
    footer.write_metadata_file(sink)
    packed = pa.compress(sink.getvalue(), "zstd", asbytes=True)
    folder.write(name, checksum(packed).encode(), b"\n", packed, durable=False)
