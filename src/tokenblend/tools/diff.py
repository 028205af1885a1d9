"""Compares two versions: their weights, tokens, input files and options, and the documents that they have in common."""

import contextlib
import tempfile
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tokenblend.errors import DataError, redact
from tokenblend.fs.folder import Folder
from tokenblend.limits import LIMITS
from tokenblend.store.manifest import Manifest, SourceRecord, open_version
from tokenblend.store.origins import documents_of, read_origins
from tokenblend.versions.changes import OptionChange, SourceChange, Version, compare

_TAGGED = np.dtype([("id", "<u8"), ("tag", "<u4")])
"""A tag is 2 * the number of the source, plus 1 in B. Validation counts as source 0."""


@dataclass(frozen=True)
class Side:
    folder: str
    version: str
    content_id: str | None
    tokens: int
    documents: int
    valid_documents: int


@dataclass
class Diff:
    a: Side
    b: Side
    sources: list[SourceChange]
    options: list[OptionChange]
    changes: list[str]
    common_documents: int | None = None
    """Training documents, in whichever sources. None if they cannot be told, and a warning says why."""
    common_valid_documents: int | None = None
    warnings: list[str] = field(default_factory=list)


def diff(url_a: str, url_b: str) -> Diff:
    a, b = Version(*open_version(url_a)), Version(*open_version(url_b))
    found = compare(a, b)
    result = Diff(_side(a), _side(b), found.sources, found.options, found.changes)
    documents = sum(side.documents + side.valid_documents for side in (result.a, result.b))
    try:
        common = _count_common(_tagged_ids(a, b, [one.name for one in found.sources]), documents)
    except DataError as error:
        result.warnings.append(f"The documents in common were not counted. {error}")
        return result
    result.common_documents, result.common_valid_documents = common[None], common[0]
    for number, source in enumerate(found.sources, 1):
        source.common_documents = common[number]
    return result


def _side(version: Version) -> Side:
    manifest, records = version.manifest, version.records.values()
    documents = sum(one.counts.documents for stages in records for one in stages)
    valid_documents = sum(part.documents for stages in records for part in stages[0].valid)
    return Side(
        redact(version.folder.url), manifest.version, manifest.content_id, manifest.tokens, documents, valid_documents
    )


def _tagged_ids(a: Version, b: Version, names: list[str]) -> Iterator[NDArray[np.void]]:
    for is_b, side in enumerate((a, b)):
        for _, manifest in side.stages.values():
            for source in manifest.sources:
                numbers = {"train": names.index(source.name) + 1}
                numbers |= {"valid": 0} if source is side.records[source.name][0] else {}  # the same in every stage
                for split, number in numbers.items():
                    for ids in _ids(manifest, source, split):
                        tagged = np.empty(len(ids), _TAGGED)
                        tagged["id"], tagged["tag"] = ids, 2 * number + is_b
                        yield tagged


def _ids(manifest: Manifest, source: SourceRecord, split: str) -> Iterator[NDArray[np.uint64]]:
    store = Folder(manifest.store)
    if not (source.train if split == "train" else source.valid):
        return
    if not (origins := source.origins and read_origins(store, source.origins)):
        raise DataError(f"The document ids of {source.name} are missing from {redact(store.url)}.")
    yield from (block["id"] for block in documents_of(store, origins, split))


def _count_common(blocks: Iterable[NDArray[np.void]], documents: int) -> Counter[int | None]:
    """Count by source, and under None over all training sources."""
    common: Counter[int | None] = Counter()
    with contextlib.closing(_buckets(blocks, 1 + documents // LIMITS.compared_at_once_documents)) as buckets:
        for bucket in buckets:
            bucket = bucket[np.argsort(bucket["tag"], kind="stable")]
            ids, tags = np.ascontiguousarray(bucket["id"]), np.ascontiguousarray(bucket["tag"])
            for number in np.unique(tags // 2).tolist():
                start, middle, stop = np.searchsorted(tags, 2 * number + np.arange(3))
                common[number] += _in_both(ids[start:middle], ids[middle:stop])
            common[None] += _in_both(*(ids[(tags >= 2) & (tags % 2 == is_b)] for is_b in (0, 1)))
    return common


def _in_both(a: NDArray[np.uint64], b: NDArray[np.uint64]) -> int:
    """Count the ids in common. One that is there several times counts as often as both have it."""
    (ids, counts), b = np.unique(a, return_counts=True), np.sort(b)
    return int(np.minimum(counts, np.searchsorted(b, ids, "right") - np.searchsorted(b, ids, "left")).sum())


def _buckets(blocks: Iterable[NDArray[np.void]], count: int) -> Generator[NDArray[np.void], None, None]:
    """Share the documents out by id over temporary files, and yield one file at a time."""
    with tempfile.TemporaryDirectory(prefix="tokenblend-") as scratch:
        for block in blocks:
            numbers = (block["id"] % np.uint64(count)).astype(np.int32)
            ends = np.cumsum(np.bincount(numbers, minlength=count))
            for number, part in enumerate(np.split(block[np.argsort(numbers)], ends[:-1])):
                with open(f"{scratch}/{number}", "ab") as file:
                    file.write(part.tobytes())
        yield from (np.fromfile(path, _TAGGED) for path in Path(scratch).iterdir())
