"""Reads many scattered stretches of the merged files into one array, with few requests."""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tokenblend.errors import redact
from tokenblend.formats.batches import Integers, bounds_of
from tokenblend.fs.checksums import DamagedFile
from tokenblend.fs.folder import Folder
from tokenblend.fs.overlap import ahead, at_once

_GAP_BYTES = 64 << 10
"""Up to this much is read and thrown away to save a request."""
_REQUEST_BYTES = 2 << 20


def read_exactly(path: str, start_bytes: int, end_bytes: int) -> bytes:
    folder, _, name = path.rpartition("/")
    if len(data := Folder(folder).read(name, start_bytes, end_bytes)) != end_bytes - start_bytes:
        raise DamagedFile(f"{redact(path)} is cut off.")
    return data


def gather(
    paths: Sequence[str | None], dtype: str, files: Integers, starts: Integers, lengths: Integers, header_bytes: int = 0
) -> NDArray[np.integer]:
    """Join the stretches of `lengths` items at `starts` of `paths[files]`. Without a path, the items are ones."""
    width, bounds = np.dtype(dtype).itemsize, bounds_of(lengths)
    joined = np.empty(bounds[-1], dtype)
    if not len(files):
        return joined
    order = np.lexsort((starts, files))
    files, begins, targets = files[order], header_bytes + starts[order] * width, bounds[order] * width
    sizes = lengths[order] * width
    is_apart = (begins[1:] - (begins + sizes)[:-1] > _GAP_BYTES) | (np.diff(begins // _REQUEST_BYTES) != 0)
    firsts = np.flatnonzero(np.append(True, is_apart | (np.diff(files) != 0)))
    ends = np.maximum.reduceat(begins + sizes, firsts)

    def read(request: tuple[int, int, int]) -> memoryview:
        file, begin, end = request
        path = paths[file]
        return memoryview(read_exactly(path, begin, end) if path else np.ones((end - begin) // width, dtype).tobytes())

    requests = zip(files[firsts].tolist(), begins[firsts].tolist(), ends.tolist(), strict=True)
    counts = np.diff(firsts, append=len(files))
    copies = zip(targets.tolist(), (begins - np.repeat(begins[firsts], counts)).tolist(), sizes.tolist(), strict=True)
    into = joined.view(np.uint8).data
    with ahead(read, requests, at_once(next(filter(None, paths)))) as contents:
        for data, count in zip(contents, counts.tolist(), strict=True):
            for target, begin, size in itertools.islice(copies, count):
                into[target : target + size] = data[begin : begin + size]
    return joined
