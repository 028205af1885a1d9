"""Where each selected document came from: its file, line and id. It outlives the chunks, so `trace` always works."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenblend.errors import Damaged, redact
from tokenblend.fs.checksums import DamagedFile, FileSum
from tokenblend.fs.folder import Folder
from tokenblend.hashing import checksum, streamed_key_of
from tokenblend.store.layout import MANIFEST
from tokenblend.store.records import read_record

ORIGINS_VERSION = 1
T = TypeVar("T")
ID_SAMPLE = "sample"
DOCUMENT = np.dtype([("line", "<u4"), ("id", "<u8"), ("tokens_hash", "<u8")])
"""`line` counts from 0 within the document's chunk."""


class OriginFile(msgspec.Struct, frozen=True, array_like=True):
    name: str
    url: str
    size_bytes: int


class ChunkOrigin(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True):
    file: OriginFile
    start_bytes: int
    first_line: int | None
    """The lines before the chunk; None if the run did not read them."""
    key: str
    documents: int
    input_checksum: str = ""
    """Under `map`, where the key is not made of the file's own lines: the checksum of those."""


class OriginBlock(msgspec.Struct):
    """The origins of consecutive documents of a split."""

    chunks: list[ChunkOrigin]
    packed: bytes
    packed_prompts: bytes = b""
    """The keys of the prompts of its pairs and conversations, in no order."""

    @property
    def documents(self) -> NDArray[np.void]:
        return np.frombuffer(self.packed, DOCUMENT)


class BlockRecord(msgspec.Struct, array_like=True):
    name: str
    documents: int
    size_bytes: int
    checksum: str


class Origins(msgspec.Struct):
    """The manifest of an entry of origins."""

    name: str
    blocks: dict[str, list[BlockRecord]]
    """By split."""
    options_keys: list[str]
    """With these, a chunk's key shows whether an input file still holds its lines. Empty for token shards."""
    id_sample: BlockRecord
    signatures: dict[str, list[BlockRecord]] | msgspec.UnsetType = msgspec.UNSET
    """Under `dedup: near`, by split. Other sources, later stages and `after` need them when the chunks are gone."""

    @property
    def all_blocks(self) -> list[BlockRecord]:
        return [self.id_sample, *itertools.chain(*self.blocks.values(), *(self.signatures or {}).values())]


class IdSample(msgspec.Struct):
    """The training documents' ids that are at most `limit`, and how often each occurs."""

    limit: int
    packed_ids: bytes
    packed_counts: bytes


def origins_name(tokens_key: str, chunks: Mapping[str, Iterable[ChunkOrigin]]) -> str:
    def place(chunk: ChunkOrigin) -> list[object]:
        file, under_map = chunk.file, [chunk.input_checksum] if chunk.input_checksum else []
        return [file.name, file.url, file.size_bytes, chunk.start_bytes, chunk.first_line, *under_map]

    places = [map(place, chunks[split]) for split in ("train", "valid")]
    return f"origins/{streamed_key_of(ORIGINS_VERSION, tokens_key, places)}"


def write_block(folder: Folder, name: str, content: object, documents: int) -> BlockRecord:
    raw = msgspec.msgpack.encode(content)
    folder.write(name, raw)
    return BlockRecord(name, documents, len(raw), checksum(raw))


def read_block(root: Folder, origins: Origins, block: BlockRecord, kind: type[T]) -> T:
    raw = (root / origins.name).read_if_there(block.name)
    if raw is None or checksum(raw) != block.checksum:
        raise Damaged(
            f"{root.path(origins.name)}/{block.name} is missing or damaged. Delete it, and run the blend that it "
            "belongs to again."
        )
    return msgspec.msgpack.decode(raw, type=kind)


def read_origins(root: Folder, name: str) -> Origins | None:
    """Read an entry's manifest. None means that the entry is absent, or that a file of it is not there whole."""
    if (origins := read_record(root / name, MANIFEST, Origins)) is None:
        return None
    sizes = {file.name: file.size_bytes for file in (root / name).files()}
    return origins if all(sizes.get(block.name) == block.size_bytes for block in origins.all_blocks) else None


def open_origins(store: Folder, name: str) -> Origins:
    if (origins := read_record(store / name, MANIFEST, Origins)) is None:
        raise DamagedFile(f"{redact(store.path(name))}/{MANIFEST} is missing or damaged.")
    return origins


def origin_files(origins: Origins) -> dict[str, FileSum]:
    blocks = origins.all_blocks
    return {f"{origins.name}/{block.name}": FileSum([(block.size_bytes, block.checksum)]) for block in blocks}


def prompts_of(root: Folder, origins: Origins, split: str) -> Iterator[NDArray[np.uint64]]:
    """Read the keys of a split's prompts, a block at a time."""
    blocks = (read_block(root, origins, block, OriginBlock) for block in origins.blocks[split])
    return (np.frombuffer(block.packed_prompts, "<u8") for block in blocks)


def signature_blocks(root: Folder, origins: Origins, split: str) -> Iterator[bytes]:
    return (read_block(root, origins, block, bytes) for block in (origins.signatures or {}).get(split, ()))


def documents_of(root: Folder, origins: Origins, split: str) -> Iterator[NDArray[np.void]]:
    """Read a split's documents, a block at a time."""
    return (read_block(root, origins, block, OriginBlock).documents for block in origins.blocks[split])
