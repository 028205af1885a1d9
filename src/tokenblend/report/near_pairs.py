"""The pairs that `dedup: near` found, each with both documents' places and texts."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenblend.fs.folder import Folder
from tokenblend.report.decoding import Decode, decode_ends
from tokenblend.selection.origins import locate
from tokenblend.store.manifest import Manifest, SourceRecord
from tokenblend.store.origins import documents_of, open_origins
from tokenblend.store.prefixes import Prefix
from tokenblend.store.records import NearPair, ends_of

_MOST_PAIRS = 20


class Shown(NamedTuple):
    place: str
    text: str


class ShownPair(NamedTuple):
    dropped: Shown
    kept: Shown
    similarity: float


def shown_pairs(
    manifest: Manifest, store: Folder, found: Mapping[str, list[NearPair]], decode: Decode
) -> list[ShownPair]:
    each = max(1, _MOST_PAIRS // max(1, sum(map(bool, found.values()))))
    pairs = [(name, pair) for name, own in found.items() for pair in own[:each]][:_MOST_PAIRS]
    kept = {}
    for id, source, split, number in _find(manifest, store, {pair.kept_id for _, pair in pairs}):
        [origin] = locate(store, source, split, [number])
        place = f"{source.name}{' (validation)' if split == 'valid' else ''}: {origin.place}"
        kept[id] = Shown(place, decode_ends(ends_of(_tokens_of(store, source, split, number)), decode))
    return [
        ShownPair(
            Shown(f"{name}: {pair.dropped.place(pair.dropped.file, 'row')}", decode_ends(pair.ends, decode)),
            kept.get(pair.kept_id, Shown(f"{pair.kept_id}, of an earlier stage or blend", "")),
            pair.similarity,
        )
        for name, pair in pairs
    ]


def _find(manifest: Manifest, store: Folder, ids: set[str]) -> Iterator[tuple[str, SourceRecord, str, int]]:
    """Yield the source, split and number of each of these documents that the version has."""
    wanted = np.array([int(id, 16) for id in ids], np.uint64)
    for source, split in ((source, split) for source in manifest.sources for split in ("train", "valid")):
        before = 0
        for block in documents_of(store, open_origins(store, source.origins), split) if ids and source.origins else ():
            for number in np.flatnonzero(np.isin(block["id"], wanted)).tolist():
                yield f"{block['id'][number]:016x}", source, split, before + number
            before += len(block)


def _tokens_of(store: Folder, source: SourceRecord, split: str, number: int) -> NDArray[np.integer]:
    for part in source.train if split == "train" else source.valid:
        if number < part.documents:
            return Prefix(store.path(f"{source.merged}/{part.name}")).document(number).ids
        number -= part.documents
    raise AssertionError("origins list only the merged documents")
