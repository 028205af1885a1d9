"""Reads the documents that the report shows of a source."""

import numpy as np

from tokenblend.errors import redact
from tokenblend.fs.folder import Folder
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
        ids = folder.read(f"{part.name}.bin", start_bytes, start_bytes + tokens * index.token_bytes)
        start, has_mask = start_bytes // index.token_bytes, f"{part.name}.mask" in part.files
        mask = np.frombuffer(folder.read(f"{part.name}.mask", start, start + tokens), np.uint8) if has_mask else None
        return Document(np.frombuffer(ids, index.dtype), mask)

    count = min(count, index.sequences)
    return folder.each(read, [number * index.sequences // count for number in range(count)])
