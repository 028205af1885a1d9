"""The names of Megatron prefixes: `train-HASH`, or `train-0001-HASH` when a split has several parts.

Megatron matches cached teacher logits to data by the prefixes' base names, so each holds a hash of its tokens. It is
the hash of the documents' hashes, which does not depend on how the input was cut into files, chunks or pieces.
"""

import itertools
import re
from collections.abc import Iterable, Iterator

import numpy as np
import xxhash
from numpy.typing import NDArray

HASH_PATTERN = "[0-9a-f]{16}"


def part_labels(split: str, count: int) -> list[str]:
    """Name a split's parts without their hashes."""
    return [split] if count == 1 else [f"{split}-{number:04d}" for number in range(count)]


def label_of(name: str) -> str:
    return re.sub(f"-{HASH_PATTERN}$", "", name)


def hash_of(name: str) -> str | None:
    """Give the hash in a prefix's name. None means that it has none."""
    return name[len(label_of(name)) + 1 :] or None


def part_names(
    split: str, part_documents: list[int], document_hashes: Iterable[NDArray[np.uint64]], split_tokens: int | None
) -> list[str]:
    """Name a split's parts, given how many documents each has, and the hashes of all documents in blocks.

    Megatron shuffles sequences, so the same documents in other pieces are other data.
    """
    digests = [xxhash.xxh3_64(seed=split_tokens or 0) for _ in part_documents]
    bounds, seen = list(itertools.accumulate(part_documents, initial=0)), 0
    for block in document_hashes:
        for digest, hashes in zip(digests, _cut(block, [bound - seen for bound in bounds]), strict=True):
            digest.update(hashes.astype("<u8").tobytes())
        seen += len(block)
    assert seen == bounds[-1]
    labels = part_labels(split, len(digests))
    return [f"{label}-{digest.hexdigest()}" for label, digest in zip(labels, digests, strict=True)]


def _cut(block: NDArray[np.uint64], bounds: list[int]) -> Iterator[NDArray[np.uint64]]:
    return (block[max(start, 0) : max(stop, 0)] for start, stop in itertools.pairwise(bounds))
