"""The teacher's cache: its predictions for each context, found by a hash of the context's tokens.

A file of the cache is compressed contexts end to end, and then an index with a row for each. It is published whole and
never changes. Its name has the index's checksum and length, and the index has each context's checksum.
"""

import sys
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenblend.arrays import Table
from tokenblend.errors import redact
from tokenblend.fs.checksums import DamagedFile, FileSum, check_size
from tokenblend.fs.folder import Folder
from tokenblend.hashing import Bytes, checksum, key_of

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

PREDICTIONS_VERSION = 1
"""Raise it when a file's bytes would mean something else. That voids every cache, at a cost of GPU-days."""
CACHES = "predictions"
FILE_PATTERN = r"[0-9a-f]{32}-\d+"
INDEX_ROW = np.dtype(
    [
        ("hash", "S16"),
        ("tokens", "<u4"),
        ("offset_bytes", "<u4"),
        ("size_bytes", "<u4"),
        ("checksum", "<u4"),
        ("loss", "<f4"),  # the sum over the rows that have a true token
        ("kept_mass", "<f4"),  # the sum over all rows
    ]
)
_STEPS_PER_NAT = 128
_ID_BYTES = 3


class Predictions(NamedTuple):
    """Row t is what the teacher expects after it has read token t, and so is about token t + 1."""

    ids: NDArray[np.integer]
    logprobs: NDArray[np.float32]
    """These two are [tokens, k], likeliest first. The log-probs are normalised over the whole vocabulary."""
    true_logprobs: NDArray[np.float32]
    """Of the token that does follow. That of a context's last row means nothing."""


class CacheFile(NamedTuple):
    name: str
    size_bytes: int

    @property
    def contexts(self) -> int:
        return int(self.name.rpartition("-")[2])


def cache_name(model_key: str, top_k: int) -> str:
    """Name a teacher's folder in the store."""
    return f"{CACHES}/{key_of(PREDICTIONS_VERSION, model_key, top_k)}"


def context_hash(ids: NDArray[np.integer]) -> bytes:
    return xxhash.xxh3_128_digest(ids.astype("<u4").data)


def _planes(values: NDArray[np.generic], dtype: str) -> NDArray[np.uint8]:
    """Give the values' lowest bytes, then their next, and so on. Each plane compresses in its own way."""
    flat = np.ascontiguousarray(values, dtype).reshape(-1)
    return np.ascontiguousarray(flat.view(np.uint8).reshape(len(flat), -1).T)


def _from_planes(planes: NDArray[np.uint8], dtype: str) -> NDArray[np.generic]:
    values = planes[-1].astype(dtype)
    for plane in planes[-2::-1]:
        values <<= 8
        values |= plane
    return values


def compress(predictions: Predictions) -> bytes:
    """Store each log-prob as whole steps below the one before it, which moves none by more than 0.008.

    The top one is set so that the kept mass stays exact, since a loss works with what is left of 1.
    """
    logprobs = predictions.logprobs
    below_top = logprobs[:, :1] - logprobs
    steps = np.rint(np.clip(below_top * _STEPS_PER_NAT, 0, 2**16 - 1))
    exact, rounded = (np.exp(-nats).sum(axis=1, dtype=np.float64) for nats in (below_top, steps / _STEPS_PER_NAT))
    top = logprobs[:, 0] + np.log(exact / rounded)
    planes = [
        *_planes(predictions.ids, "<u4")[:_ID_BYTES],
        *_planes(np.diff(steps.astype(np.uint16), axis=1, prepend=np.uint16(0)), "<u2"),
        *_planes(np.concatenate([top, predictions.true_logprobs]), "<f4"),
    ]
    compressor = zstd.ZstdCompressor(level=1)
    blocks = [compressor.compress(plane.data, compressor.FLUSH_BLOCK) for plane in planes]
    return b"".join([*blocks, compressor.flush()])


def decompress(contexts: list[tuple[bytes, int]], top_k: int) -> Predictions:
    """Give the first rows of compressed contexts, end to end. Each comes with how many rows are wanted."""
    plane_count, rows = _ID_BYTES + 2, sum(length for _, length in contexts)
    kept, floats, start = np.empty((plane_count, rows, top_k), np.uint8), np.empty((4, 2, rows), np.uint8), 0
    for data, length in contexts:
        planes = np.frombuffer(zstd.decompress(data), np.uint8)
        tokens = len(planes) // (plane_count * top_k + 8)
        kept[:, start : start + length] = planes[: -8 * tokens].reshape(plane_count, tokens, top_k)[:, :length]
        floats[:, :, start : start + length] = planes[-8 * tokens :].reshape(4, 2, tokens)[:, :, :length]
        start += length
    top, true_logprobs = _from_planes(floats, "<u4").view(np.float32)
    steps = np.cumsum(_from_planes(kept[_ID_BYTES:], "<u2"), axis=1, dtype=np.uint16)
    logprobs = steps * np.float32(-1 / _STEPS_PER_NAT)
    logprobs += top[:, None]
    return Predictions(_from_planes(kept[:_ID_BYTES], "<i4").view(np.int32), logprobs, true_logprobs)


def file_with(index: Table) -> CacheFile:
    return CacheFile(f"{checksum(index.tobytes())}-{len(index)}", int(index["size_bytes"].sum()) + index.nbytes)


class FileWriter:
    """Collects contexts for the next file of a cache."""

    def __init__(self, cache: Folder) -> None:
        self._cache = cache
        self._contexts: list[bytes] = []
        self._rows: list[tuple[object, ...]] = []
        self.size_bytes = 0

    def add(self, hash: bytes, predictions: Predictions) -> None:
        loss, kept_mass = -predictions.true_logprobs[:-1].sum(), np.exp(predictions.logprobs).sum()
        self.add_compressed(hash, compress(predictions), len(predictions.ids), loss, kept_mass)

    def add_compressed(self, hash: bytes, data: bytes, tokens: int, loss: float, kept_mass: float) -> None:
        self._rows.append((hash, tokens, self.size_bytes, len(data), xxhash.xxh32_intdigest(data), loss, kept_mass))
        self._contexts.append(data)
        self.size_bytes += len(data)

    def publish(self) -> CacheFile:
        """Write the file, and begin another."""
        index = np.array(self._rows, INDEX_ROW)
        file = file_with(index)
        self._cache.write(file.name, *self._contexts, index.tobytes())
        self._contexts, self._rows, self.size_bytes = [], [], 0
        return file


def _read(cache: Folder, name: str, start_bytes: int, end_bytes: int) -> bytes:
    try:
        return cache.read(name, start_bytes, end_bytes)
    except FileNotFoundError:
        raise DamagedFile(f"{redact(cache.path(name))} is missing.") from None


def _check_context(cache: Folder, name: str, offset_bytes: int, expected: int, data: Bytes) -> None:
    if xxhash.xxh32_intdigest(data) != expected:
        raise DamagedFile(f"{redact(cache.path(name))} fails its checksum from byte {offset_bytes:,} on.")


def read_context(cache: Folder, name: str, offset_bytes: int, size_bytes: int, expected: int) -> bytes:
    """Read a compressed context, and compare it with its checksum."""
    data = _read(cache, name, offset_bytes, offset_bytes + size_bytes)
    _check_context(cache, name, offset_bytes, expected, data)
    return data


def read_index(cache: Folder, file: CacheFile) -> Table:
    data = _read(cache, file.name, max(0, file.size_bytes - file.contexts * INDEX_ROW.itemsize), file.size_bytes)
    if not file.name.startswith(checksum(data)):
        raise DamagedFile(f"{redact(cache.path(file.name))} is cut off, or its index fails its checksum.")
    return np.frombuffer(data, INDEX_ROW)


def read_file(cache: Folder, file: CacheFile) -> memoryview:
    """Read all of a file's contexts, and compare each with its checksum."""
    check_size(cache, file.name, FileSum([(file.size_bytes, "")]))
    index = read_index(cache, file)
    contexts = memoryview(_read(cache, file.name, 0, file.size_bytes - index.nbytes))
    for offset_bytes, size_bytes, expected in index[["offset_bytes", "size_bytes", "checksum"]].tolist():
        _check_context(cache, file.name, offset_bytes, expected, contexts[offset_bytes : offset_bytes + size_bytes])
    return contexts
