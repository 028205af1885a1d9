"""How a merge is cut into parts and pieces.

Both rules are part of the stored format. A part is a .bin/.idx pair. A piece is what one worker sums of it; the
pieces' checksums seed the shuffle of every export, so another rule would silently give other exports.
"""

import itertools
import math

from tokenblend.store.records import Pick

PART_BYTES = 128 << 30
PART_DOCUMENTS = 1 << 30
PIECE_TOKENS = 8 << 20


def split_into_parts(picks: list[Pick], token_bytes: int) -> list[list[Pick]]:
    """Group the picks into parts of about equal size: a short last one could hang Megatron's split."""
    loads = [max(pick.tokens * token_bytes / PART_BYTES, pick.documents / PART_DOCUMENTS) for pick in picks]
    total = sum(loads)
    middles = (end - load / 2 for load, end in zip(loads, itertools.accumulate(loads), strict=True))
    numbers = (int(middle / total * math.ceil(total)) for middle in middles)
    return [
        [pick for _, pick in group]
        for _, group in itertools.groupby(zip(numbers, picks, strict=True), lambda pair: pair[0])
    ]


def split_into_pieces(picks: list[Pick]) -> list[list[Pick]]:
    """Group a part's picks into pieces. A piece ends with the pick that brings it to PIECE_TOKENS."""
    pieces: list[list[Pick]] = []
    tokens = PIECE_TOKENS
    for pick in picks:
        if tokens >= PIECE_TOKENS:
            pieces.append([])
            tokens = 0
        pieces[-1].append(pick)
        tokens += pick.tokens
    return pieces
