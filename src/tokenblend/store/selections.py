"""The file that holds a source's selection: one MessagePack map, written and read a little at a time.

msgspec cannot do that, so `msgpack` does. It is imported late, since workers and a run with nothing to do need none.
"""

import tempfile
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple

import msgspec
import xxhash

from tokenblend.fs.folder import Folder, naming
from tokenblend.fs.spill import DiskList, batched
from tokenblend.hashing import checksum_of_blocks
from tokenblend.limits import LIMITS
from tokenblend.store.layout import SELECTION
from tokenblend.store.records import SelectionRow, Tokenized

_VALUES_AT_ONCE = 256


class Selection(NamedTuple):
    """Each split has a row for every chunk that gives it documents, in input order."""

    train: DiskList[SelectionRow]
    valid: DiskList[SelectionRow]
    consumed: DiskList[str]
    """The key of every chunk that making this selection again would need."""


def packed_list(count: int, values: Iterable[object]) -> Iterator[bytes]:
    """Yield the MessagePack of a list of `count` values."""
    import msgpack

    yield msgpack.Packer().pack_array_header(count)
    for batch in batched(values, _VALUES_AT_ONCE):
        yield b"".join(map(msgspec.msgpack.encode, batch))


def packed_selection(selection: Selection) -> Iterator[bytes]:
    import msgpack

    yield msgpack.Packer().pack_map_header(len(selection))
    for name, values in selection._asdict().items():
        yield msgspec.msgpack.encode(name)
        yield from packed_list(len(values), values)


def write_selection(folder: Folder, selection: Selection) -> None:
    with folder.writing(SELECTION) as file:
        file.writelines(packed_selection(selection))


def has_selection(root: Folder, tokenized: Tokenized) -> bool:
    return checksum_of_blocks(_stored_bytes(root / tokenized.name)) == tokenized.selection_checksum


def read_selection(root: Folder, tokenized: Tokenized) -> Selection | None:
    """Read an entry's selection. None means that it is absent or damaged."""
    with tempfile.SpooledTemporaryFile(LIMITS.disk_table_held_bytes, prefix="tokenblend-") as copy:
        digest = xxhash.xxh3_128()
        for data in _stored_bytes(root / tokenized.name):
            digest.update(data)
            with naming(tempfile.gettempdir()):
                copy.write(data)
        if digest.hexdigest() != tokenized.selection_checksum:
            return None
        copy.seek(0)
        return _unpack(copy)


def _stored_bytes(folder: Folder) -> Iterator[bytes]:
    """Yield the file's bytes, or none if it is missing. A short file takes one request."""
    step = LIMITS.selection_read_bytes
    try:
        first = folder.read(SELECTION, 0, step)
        yield first
        if len(first) == step:
            for start in range(step, folder.size_bytes(SELECTION) or 0, step):
                yield folder.read(SELECTION, start, start + step)
    except (FileNotFoundError, NotADirectoryError):
        return


def _unpack(file: IO[bytes]) -> Selection:
    import msgpack

    selection = Selection(DiskList(SelectionRow), DiskList(SelectionRow), DiskList(str))
    unpacker = msgpack.Unpacker(file)
    for _ in range(unpacker.read_map_header()):
        name = unpacker.unpack()
        values = getattr(selection, name)
        for _ in range(unpacker.read_array_header()):
            value = unpacker.unpack()
            values.append(value if name == "consumed" else SelectionRow(*value))
    return selection
