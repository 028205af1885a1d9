"""How a merge is cut into parts and pieces.

Both rules are part of the stored format. A part is a .bin/.idx pair. A piece is what one worker sums of it; the
pieces' checksums seed the shuffle of every export, so another rule would silently give other exports.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tokenblend.fs.spill import DiskList
from tokenblend.limits import LIMITS
from tokenblend.store.records import Pick


@dataclass
class PartSize:
    picks: int = 0
    documents: int = 0
    tokens: int = 0


def split_into_parts(picks: DiskList[Pick], token_bytes: int) -> list[PartSize]:
    """Group the picks into parts of about equal size: a short last one could hang Megatron's split."""

    def load_of(pick: Pick) -> float:
        return max(pick.tokens * token_bytes / LIMITS.part_bytes, pick.documents / LIMITS.part_documents)

    total, end = sum(map(load_of, picks)), 0.0
    parts: list[PartSize] = []
    previous = None
    for pick in picks:
        end += (load := load_of(pick))
        if (number := int((end - load / 2) / total * math.ceil(total))) != previous:
            parts.append(PartSize())
        part, previous = parts[-1], number
        part.picks += 1
        part.documents += pick.documents
        part.tokens += pick.tokens
    return parts


def split_into_pieces(picks: Iterable[Pick]) -> Iterator[list[Pick]]:
    """Group a part's picks into pieces. A piece ends with the pick that brings it to LIMITS.piece_tokens."""
    piece: list[Pick] = []
    tokens = 0
    for pick in picks:
        piece.append(pick)
        if (tokens := tokens + pick.tokens) >= LIMITS.piece_tokens:
            yield piece
            piece, tokens = [], 0
    if piece:
        yield piece
