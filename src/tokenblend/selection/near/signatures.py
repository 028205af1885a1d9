"""A document's MinHash signature, and when two are near.

Two documents are near if they share three quarters of all their shingles, and each of their parts, without its
boilerplate, is alike too. A few values of the parts are the **bands**, by which likely pairs are found.
"""

import itertools
import struct
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tokenblend.arrays import Integers, Table, bounds_of
from tokenblend.documents.kinds.kind import Parts
from tokenblend.hashing import Hashes, mix
from tokenblend.selection.near.shingles import own_shingles, shingles_of

SIGNATURE_VERSION = 2
"""Raise it when the same documents would get other signatures, or other pairs would be near."""
BANDS = 7
_BAND_VALUES = 4
"""With these two, two texts share a band 9,994 times in 10,000 at a similarity of 0.9, and 93 times in 100 at 0.75."""
_WHOLE_VALUES, _PART_VALUES = 256, 64
_LEAST_WHOLE, _LEAST_PART = 0.75, 0.6
"""The first is five standard errors of its estimate from both 0.6 and 0.9."""
_TEXTS = len(Parts._fields)
SIGNATURE = np.dtype(
    [
        ("id", "<u8"),
        ("bands", "<u4", BANDS),
        ("whole", "u1", _WHOLE_VALUES // 2),
        ("parts", "u1", (_TEXTS - 1, _PART_VALUES // 2)),
    ]
)
"""Four bits of each value are kept, which say almost as much as all 32. The setting counts only in the whole."""


def signatures_of(documents: Sequence[Parts], common: Hashes) -> Table:
    """Sign documents, and leave their ids 0."""
    shingles, signatures = (
        shingles_of([text for parts in documents for text in parts]),
        np.zeros(len(documents), SIGNATURE),
    )
    signatures["whole"] = _packed(_min_hashes(shingles.hashes, shingles.bounds[::_TEXTS], _WHOLE_VALUES))
    roles = np.tile(Parts._fields, len(documents))
    is_own = own_shingles(shingles, common, roles == "prompt")
    values = _min_hashes(shingles.hashes[is_own], bounds_of(is_own)[shingles.bounds], _PART_VALUES)
    parts = values.reshape(len(documents), _TEXTS, _PART_VALUES)[:, 1:]
    signatures["parts"] = _packed(parts)
    # Every part is in each band, or the many answers to one long prompt would all have the first one as their holder.
    bands = np.zeros((len(documents), BANDS), np.uint64)
    for part, first in itertools.product(range(_TEXTS - 1), range(0, BANDS * _BAND_VALUES, BANDS)):
        bands = mix(bands + parts[:, part, first : first + BANDS])
    signatures["bands"] = bands >> np.uint64(32)
    return signatures


def _min_hashes(hashes: Hashes, bounds: Integers, count: int) -> NDArray[np.uint32]:
    """Give `count` values for each set of hashes. Those of an empty set are the highest."""
    from rensa import RMinHash

    is_filled = np.diff(bounds) > 0
    rows = RMinHash.digest_matrix_from_flat_token_hashes(hashes, np.unique(bounds).astype(np.uint64), count, 0)
    packed = b"".join(itertools.starmap(struct.Struct(f"<{count}I").pack, rows.to_rows()))
    values = np.full((len(is_filled), count), 2**32 - 1, np.uint32)
    values[is_filled] = np.frombuffer(packed, "<u4").reshape(-1, count)
    return values


def _packed(values: NDArray[np.uint32]) -> NDArray[np.uint8]:
    digits = (values * np.uint32(0x9E3779B1) >> 28).astype(np.uint8)
    return (digits[..., ::2] << 4 | digits[..., 1::2]).astype(np.uint8)


def _similarity(packed: NDArray[np.uint8], others: NDArray[np.uint8]) -> NDArray[np.float64]:
    """Estimate Jaccard's index. Values that differ have the same four bits once in 16 times."""
    differences = packed ^ others
    agreeing = (differences < 16).sum(axis=-1) + (differences & 15 == 0).sum(axis=-1)
    return (16 * agreeing / (2 * packed.shape[-1]) - 1) / 15


def nearness(signatures: Table, others: Table) -> NDArray[np.float64]:
    """Give each pair's similarity if it is near, and else 0. A document is not near itself: a stage may repeat it."""
    whole = _similarity(signatures["whole"], others["whole"])
    are_parts_alike = (_similarity(signatures["parts"], others["parts"]) >= _LEAST_PART).all(axis=-1)
    return whole * ((whole >= _LEAST_WHOLE) & are_parts_alike & (signatures["id"] != others["id"]))
