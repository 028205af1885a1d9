"""Reads the documents that the report shows of a source."""

import numpy as np

from tokenblend.errors import redact
from tokenblend.fs.folder import Folder
from tokenblend.store.columns import LOSS_MASK
from tokenblend.store.prefixes import Document, Index
from tokenblend.store.records import Part

_SMALL_INDEX_BYTES = 1 << 20


def sample_documents(folder: Folder, part: Part, count: int) -> list[Document]:
    """Read up to `count` evenly spaced documents, in few requests: the part's record says what files it has."""
    name = f"{part.name}.idx"
    size_bytes = part.files[name].size_bytes
    whole = folder.read(name) if size_bytes <= _SMALL_INDEX_BYTES else None
    index = Index.open(
        redact(folder.path(name)),
        lambda start, end: folder.read(name, start, end) if whole is None else whole[start:end],
        size_bytes,
    )

    def read(number: int) -> Document:
        # A document with no tokens has no sequence, so the sequences are the documents worth showing.
        start_bytes, tokens = int(index.starts_bytes(number, number + 1)[0]), int(index.lengths(number, number + 1)[0])
        data = folder.read(f"{part.name}.bin", start_bytes, start_bytes + tokens * index.token_bytes)
        ids, start = np.frombuffer(data, index.dtype), start_bytes // index.token_bytes
        if LOSS_MASK.name not in part.columns:
            return Document(ids)
        return Document(ids, np.frombuffer(folder.read(part.name + LOSS_MASK.suffix, start, start + tokens), np.uint8))

    count = min(count, index.sequences)
    return folder.each(read, [number * index.sequences // count for number in range(count)])
