"""Megatron's .bin/.idx pairs, in which the store keeps merged tokens: their index, their names, and reading them."""

import bisect
import functools
import itertools
import re
import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import IO, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenblend.arrays import split
from tokenblend.errors import DataError, redact
from tokenblend.fs.folder import Folder
from tokenblend.store.columns import LOSS_MASK

_HEADER = struct.Struct("<9sQBQQ")
_MAGIC = b"MMIDIDX\0\0"
_DTYPES = {1: "|u1", 2: "|i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_BLOCK = 1 << 20
_SEARCHED_AT_ONCE = 1 << 17
MAX_SEQUENCES = 2**31 - 1
LENGTHS_OFFSET_BYTES = _HEADER.size
ReadRange = Callable[[int, int], bytes]
Blocks = Callable[[], Iterable[NDArray[np.integer]]]
"""Gives a long array in blocks, anew at each call."""
_READ_BYTES = 16 << 20
HASH_PATTERN = "[0-9a-f]{16}"


def dtype_for(highest_id: int) -> str:
    """Choose uint16 or int32 for the ids, by the rule that Megatron's --per-dataset-sequences-path assumes."""
    return "<u2" if highest_id < 2**16 else "<i4"


def write_index(
    file: IO[bytes], dtype: str, lengths: Blocks, boundaries: Iterable[NDArray[np.integer]], documents: int
) -> int:
    """Write a .idx file, and count its sequences. `boundaries` come in blocks, and leave out the leading 0."""
    sequences = sum(map(len, lengths()))
    if sequences > MAX_SEQUENCES:
        raise DataError(f"{sequences:,} sequences are more than the {MAX_SEQUENCES:,} that Megatron can index.")
    code = next(code for code, known in _DTYPES.items() if known == dtype)
    file.write(_HEADER.pack(_MAGIC, 1, code, sequences, documents + 1))
    for block in lengths():
        file.write(block.astype("<i4", copy=False).data)
    offset_bytes = 0
    for block in filter(len, lengths()):
        sizes = block.astype("<i8") * np.dtype(dtype).itemsize
        ends = np.cumsum(sizes) + offset_bytes
        file.write((ends - sizes).data)
        offset_bytes = int(ends[-1])
    file.write(bytes(8))
    for block in boundaries:
        file.write(block.astype("<i8").data)
    return sequences


def write_document_index(file: IO[bytes], dtype: str, lengths: Blocks, split_tokens: int | None = None) -> int:
    """Write a .idx file, and count its sequences.

    A document is one sequence, or several of up to `split_tokens`. An empty one gets none, as in Megatron's builder.
    """

    def sequences() -> Iterator[NDArray[np.integer]]:
        blocks = (block[block > 0] for block in lengths())
        return (split(block.astype(np.int64), split_tokens).lengths for block in blocks) if split_tokens else blocks

    def boundaries() -> Iterator[NDArray[np.integer]]:
        before = 0
        for block in lengths():
            counts = -(-block.astype(np.int64) // split_tokens) if split_tokens else np.minimum(block, 1)
            ends = np.cumsum(counts, dtype=np.int64) + before
            before = int(ends[-1])
            yield ends

    return write_index(file, dtype, sequences, boundaries(), sum(map(len, lengths())))


def in_blocks(array: NDArray[np.integer]) -> Blocks:
    return lambda: (array[start : start + _BLOCK] for start in range(0, len(array), _BLOCK))


class SequencePlace(NamedTuple):
    document: int
    document_tokens: int
    start: int
    """Where the sequence starts in its document."""


@dataclass(frozen=True)
class Index:
    """Reads a .idx file by ranges, so that its size does not matter."""

    path: str
    read: ReadRange
    dtype: str
    sequences: int
    documents: int

    @classmethod
    def open(cls, path: str, read: ReadRange, size_bytes: int) -> "Index":
        head = read(0, min(size_bytes, _HEADER.size))
        if len(head) < _HEADER.size or not head.startswith(_MAGIC):
            raise DataError(f"{path} is not a Megatron index: it does not start with MMIDIDX and a whole header.")
        _, version, code, sequences, boundaries = _HEADER.unpack(head)
        if version != 1 or code not in _DTYPES:
            raise DataError(f"{path} has version {version} and dtype code {code}; expected version 1 and integer ids.")
        expected = _HEADER.size + 12 * sequences + 8 * boundaries
        if size_bytes != expected or boundaries == 0:
            raise DataError(
                f"{path} has {size_bytes:,} bytes where its header implies {expected:,}. "
                "It is cut off, damaged or multimodal: make or copy it again."
            )
        return cls(path, read, _DTYPES[code], sequences, boundaries - 1)

    @property
    def token_bytes(self) -> int:
        return np.dtype(self.dtype).itemsize

    def _array(self, offset: int, dtype: str, start: int, stop: int) -> NDArray[np.int64]:
        size, base = np.dtype(dtype).itemsize, _HEADER.size + offset
        return np.frombuffer(self.read(base + start * size, base + stop * size), dtype).astype(np.int64)

    def lengths(self, start: int, stop: int) -> NDArray[np.int64]:
        return self._array(0, "<i4", start, stop)

    def starts_bytes(self, start: int, stop: int) -> NDArray[np.int64]:
        return self._array(4 * self.sequences, "<i8", start, stop)

    def boundaries(self, start: int, stop: int) -> NDArray[np.int64]:
        return self._array(12 * self.sequences, "<i8", start, stop)

    def document_offsets(self, start: int, stop: int) -> NDArray[np.int64]:
        """Give where documents `start` to `stop` begin in the .bin, in tokens, and where the last one ends."""
        boundaries = self.boundaries(start, stop + 1)
        first, last = int(boundaries[0]), int(boundaries[-1])
        if first < 0 or last > self.sequences or (np.diff(boundaries) < 0).any():
            raise self._inconsistent("document boundaries are out of order")
        if first == last:
            return np.full(len(boundaries), self._end_tokens(first), np.int64)
        lengths, starts = self.lengths(first, last), self.starts_bytes(first, last)
        offsets = self._end_tokens(first) + np.concatenate([[0], np.cumsum(lengths)])
        if (lengths < 0).any() or offsets[0] < 0 or (starts != offsets[:-1] * self.token_bytes).any():
            raise self._inconsistent("sequence starts do not follow from the lengths")
        return offsets[boundaries - first]

    def place_of(self, sequence: int) -> SequencePlace:
        """Find a sequence's document. An empty document has no sequence, and a split one has several."""
        document = min(sequence, self.documents - 1)
        bounds = self.boundaries(document, document + 2)
        if not bounds[0] <= sequence < bounds[1]:
            numbers = range(self.documents)
            document = bisect.bisect_right(numbers, sequence, key=lambda n: self.boundaries(n, n + 1)[0]) - 1
            bounds = self.boundaries(document, document + 2)
        lengths = self.lengths(*bounds)
        return SequencePlace(document, int(lengths.sum()), int(lengths[: sequence - bounds[0]].sum()))

    def documents_with(self, sequences: NDArray[np.int64], among: range) -> NDArray[np.int64]:
        """Find the document of each sequence, by a binary search that they make together."""
        if not len(sequences):
            return sequences
        if len(among) <= _SEARCHED_AT_ONCE:
            return among.start + np.searchsorted(self.boundaries(among.start, among.stop), sequences, "right") - 1
        middle, documents = len(among) // 2, np.empty_like(sequences)
        is_early = sequences < self.boundaries(among[middle], among[middle] + 1)[0]
        documents[is_early] = self.documents_with(sequences[is_early], among[:middle])
        documents[~is_early] = self.documents_with(sequences[~is_early], among[middle:])
        return documents

    def _end_tokens(self, sequences: int) -> int:
        if sequences == 0:
            return 0
        last = (sequences - 1, sequences)
        return int(self.starts_bytes(*last)[0]) // self.token_bytes + int(self.lengths(*last)[0])

    def offset_blocks(self) -> Iterator[NDArray[np.int64]]:
        """Yield the `document_offsets` of the whole file, a block at a time."""
        for start in range(0, self.documents, _BLOCK):
            yield self.document_offsets(start, min(start + _BLOCK, self.documents))

    def check(self, bin_bytes: int) -> None:
        """Check the index against the size of its .bin. Megatron itself opens a cut-off one, and fails hours later."""
        if self.boundaries(0, 1)[0] != 0 or self.boundaries(self.documents, self.documents + 1)[0] != self.sequences:
            raise self._inconsistent("document boundaries do not span the sequences")
        expected = self._end_tokens(self.sequences) * self.token_bytes
        if expected != bin_bytes:
            raise DataError(
                f"{self.path.removesuffix('.idx')}.bin has {bin_bytes:,} bytes where its index implies {expected:,}. "
                "It is cut off or belongs to another index: make or copy it again."
            )

    def _inconsistent(self, what: str) -> DataError:
        return DataError(f"{self.path} is damaged: its {what}. Make or copy it again.")


class Document(NamedTuple):
    """One document, or a stretch of tokens, as it is shown to a user."""

    ids: NDArray[np.integer]
    mask: NDArray[np.uint8] | None = None
    """1 where the token is trained on; None means everywhere."""
    source: str = ""
    number: int = 0
    """Its sequence's number in that source's split, from 0."""
    start: int = 0
    """Where in that sequence it starts, if it is a fragment of one."""


class Prefix:
    def __init__(self, prefix: str) -> None:
        parent, _, self.name = prefix.rpartition("/")
        self.folder = Folder(parent)
        sizes = {suffix: self.folder.size_bytes(self.name + suffix) for suffix in (".idx", ".bin", LOSS_MASK.suffix)}
        if sizes[".idx"] is None or sizes[".bin"] is None:
            raise DataError(f"{redact(prefix)}{'.idx' if sizes['.idx'] is None else '.bin'} is missing.")
        self.size_bytes, self.masked = sizes[".bin"], sizes[LOSS_MASK.suffix] is not None
        self.index = Index.open(
            redact(f"{prefix}.idx"), functools.partial(self.folder.read, f"{self.name}.idx"), sizes[".idx"]
        )
        self.index.check(self.size_bytes)
        self.tokens = self.size_bytes // self.index.token_bytes

    def read(self, start: int, stop: int) -> Document:
        """Read the tokens from `start` to `stop`."""
        width = self.index.token_bytes
        ids = np.frombuffer(self.folder.read(f"{self.name}.bin", start * width, stop * width), self.index.dtype)
        if not self.masked:
            return Document(ids)
        return Document(ids, np.frombuffer(self.folder.read(self.name + LOSS_MASK.suffix, start, stop), np.uint8))

    def document(self, number: int) -> Document:
        start, stop = self.index.document_offsets(number, number + 1).tolist()
        return self.read(start, stop)

    def spread(self, count: int) -> list[Document]:
        """Read up to `count` documents, evenly spaced."""
        count = min(count, self.index.documents)
        return [self.document(number * self.index.documents // count) for number in range(count)]

    def documents(self) -> Iterator[NDArray[np.integer]]:
        """Yield every document that has tokens, in order."""
        held, held_start = np.empty(0, self.index.dtype), 0
        for offsets in self.index.offset_blocks():
            for start, stop in itertools.pairwise(np.unique(offsets).tolist()):
                if stop > held_start + len(held):
                    ahead = min(start + _READ_BYTES // self.index.token_bytes, self.tokens)
                    held, held_start = self.read(start, max(stop, ahead)).ids, start
                yield held[start - held_start : stop - held_start]

    def stretches(self) -> Iterator[NDArray[np.integer]]:
        for start in range(0, self.size_bytes, _READ_BYTES):
            end = min(start + _READ_BYTES, self.size_bytes)
            yield np.frombuffer(self.folder.read(f"{self.name}.bin", start, end), self.index.dtype)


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

    Megatron shuffles sequences, so the same documents in other sequences are other data.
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
