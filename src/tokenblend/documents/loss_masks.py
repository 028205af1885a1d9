"""From the characters that are trained on to the tokens that are.

With a fast engine each token stands for a fixed number of bytes, so positions follow from the ids alone.
"""

import functools
import itertools
import json
import unicodedata
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenblend.arrays import bounds_of
from tokenblend.documents.chat.template import Span
from tokenblend.documents.records import BadRecordError
from tokenblend.documents.tokenizer.cuts import cut_points
from tokenblend.documents.tokenizer.engines import EXACT_BY_DEFINITION, PYTHON_ENGINES, TokenizerFiles, reference
from tokenblend.errors import DataError
from tokenblend.store.options import Recipe
from tokenblend.store.tokenizers import BACKEND

Positions = NDArray[np.int64]
_SPACE_MARK = "\u2581"
_WHITE_SPACE = "".join(filter(str.isspace, map(chr, [*range(0x1C), *range(0x20, 0x3001)])))
"""Unicode's, which `lstrip` and `rstrip` tokens swallow. Python's has four control characters more."""


@dataclass(frozen=True)
class _Vocabulary:
    sizes_bytes: Positions
    is_added: NDArray[np.bool_]
    added: dict[int, dict[str, Any]]
    marks_spaces: bool
    """As SentencePiece does, which also puts a space in front of a text."""
    composes: bool


@functools.lru_cache(maxsize=2)
def _vocabulary(folder: str) -> _Vocabulary:
    structure = json.loads(TokenizerFiles.at(folder).backend)
    tokens, marks_spaces = structure["model"]["vocab"], bool(structure["model"].get("byte_fallback"))
    added = {token["id"]: token for token in structure["added_tokens"]}
    sizes = {id: len(_spelled(token, True) if marks_spaces else token) for token, id in tokens.items()}
    sizes |= {id: len(_spelled(token["content"], marks_spaces)) for id, token in added.items()}
    if marks_spaces:
        byte_names = (f"<0x{byte:02X}>" for byte in range(256))
        sizes |= {tokens[name]: 1 for name in byte_names if name in tokens}
    table = np.zeros(max(sizes) + 1, np.int64)
    table[list(sizes)] = list(sizes.values())
    is_added = np.isin(np.arange(len(table)), list(added))
    return _Vocabulary(table, is_added, added, marks_spaces, '"NFC"' in json.dumps(structure["normalizer"]))


def _spelled(text: str, marks_spaces: bool) -> bytes:
    """Give the bytes of a text, where a space mark takes one, as the space that it stands for does."""
    return (text.replace(_SPACE_MARK, "_") if marks_spaces else text).encode()


def masks_at_once(
    recipe: Recipe, texts: list[str], ids: list[bytes], spans: list[list[Span] | None]
) -> list[bytes | None]:
    """Give the `token_mask` of each text that has spans and whose tokens spell just its bytes, and None for others."""
    is_wanted = any(spans) and recipe.engine not in EXACT_BY_DEFINITION
    if not is_wanted or (vocabulary := _vocabulary(recipe.tokenizer_folder)).marks_spaces:
        return [None] * len(texts)
    positions = bounds_of(vocabulary.sizes_bytes.take(np.frombuffer(b"".join(ids), recipe.dtype)))
    firsts = bounds_of(np.fromiter(map(len, ids), np.int64, len(ids))) // np.dtype(recipe.dtype).itemsize
    all_bounds, fits = [], []
    for text, own, (start, end) in zip(texts, spans, itertools.pairwise(positions[firsts].tolist()), strict=True):
        in_bytes = _in_bytes(text, _bounds(own), vocabulary) if own else None
        fits.append(in_bytes is not None and len(in_bytes[0]) == end - start)
        if in_bytes and fits[-1]:
            all_bounds += [min(start + at, end) for at in in_bytes[1]]  # `compat` cuts a text, and not its spans
    mask = _covered(positions[:-1], positions[1:], all_bounds)
    tokens = itertools.pairwise(firsts.tolist())
    return [mask[first:stop] if fit else None for fit, (first, stop) in zip(fits, tokens, strict=True)]


def _bounds(spans: list[Span]) -> list[int]:
    return [at for span in spans if span[0] < span[1] for at in span]


def token_mask(recipe: Recipe, text: str, ids: bytes, spans: list[Span], parse_special_tokens: bool) -> bytes:
    """Give one byte per token: 1 if any of its characters lies in a span. The spans are in order."""
    tokens, bounds = np.frombuffer(ids, recipe.dtype), _bounds(spans)
    if not bounds or not ids:
        return bytes(len(tokens))
    if recipe.engine not in EXACT_BY_DEFINITION:
        vocabulary = _vocabulary(recipe.tokenizer_folder)
        if in_bytes := _in_bytes(text, bounds, vocabulary):
            spelled, byte_bounds = in_bytes
            if positions := _positions(spelled, tokens, vocabulary):
                return _covered(*positions, byte_bounds)
    files = TokenizerFiles.at(recipe.tokenizer_folder)
    if recipe.engine in PYTHON_ENGINES and files.folder.size_bytes(BACKEND) is None:
        raise DataError("needs a loss mask, and this tokenizer gives no character offsets. Set `loss_mask: false`.")
    starts, ends = _character_spans(text, files, parse_special_tokens).T
    if len(starts) != len(tokens):
        raise DataError("needs a loss mask, and this tokenizer's offsets do not match its ids. Set `loss_mask: false`.")
    return _covered(starts, ends, bounds)


def token_starts(recipe: Recipe, text: str, ids: bytes, numbers: list[int]) -> list[int]:
    """Give the character at which each of some tokens of a plain text starts. Their numbers are in order."""
    tokens = np.frombuffer(ids, recipe.dtype)
    if recipe.engine not in EXACT_BY_DEFINITION:
        vocabulary = _vocabulary(recipe.tokenizer_folder)
        spelled = _spelled(text, vocabulary.marks_spaces)
        is_as_written = not vocabulary.composes or unicodedata.is_normalized("NFC", text)
        if is_as_written and (positions := _positions(spelled, tokens, vocabulary)):
            begins_character = np.frombuffer(spelled, np.uint8) & 0xC0 != 0x80
            stretches = np.split(begins_character, positions[0][numbers] + 1)[:-1]
            return [count - 1 for count in itertools.accumulate(int(np.count_nonzero(part)) for part in stretches)]
    files = TokenizerFiles.at(recipe.tokenizer_folder)
    has_offsets = recipe.engine not in PYTHON_ENGINES or files.folder.size_bytes(BACKEND) is not None
    if not has_offsets or len(spans := _character_spans(text, files, recipe.parse_special_tokens)) != len(tokens):
        raise DataError(
            "has a text to cut, and this tokenizer does not say where its tokens lie. Set `overlong: drop`."
        )
    return [int(start) for start in spans[numbers, 0]]


def _character_spans(text: str, files: TokenizerFiles, parse_special_tokens: bool) -> Positions:
    """Ask the reference for each token's characters. A long text is cut as it is for its ids."""
    cuts = cut_points(text, "tokenizers", files)
    if cuts is None:
        raise BadRecordError("the text goes on too long without a space to get a loss mask; set `loss_mask: false`")
    spans_of = functools.partial(reference(files).character_spans, parse_special_tokens=parse_special_tokens)
    parts = [spans_of(text[: cuts[1]])]
    for start, end in itertools.pairwise(cuts[1:]):
        lead_tokens = len(spans_of(text[start - 1]))
        parts.append(spans_of(text[start - 1 : end])[lead_tokens:] + start - 1)
    return np.concatenate(parts)


def _covered(starts: Positions, ends: Positions, bounds: list[int]) -> bytes:
    mask = bytearray(len(ends))
    firsts, stops = ends.searchsorted(bounds[::2], "right").tolist(), starts.searchsorted(bounds[1::2]).tolist()
    for first, stop in zip(firsts, stops, strict=True):
        mask[first:stop] = b"\1" * (stop - first)
    return bytes(mask)


def _in_bytes(text: str, bounds: list[int], vocabulary: _Vocabulary) -> tuple[bytes, list[int]] | None:
    """Give the bytes that the tokens spell, and the bounds in them; None if normalizing joins across a bound."""
    if text.isascii():
        return text.encode(), bounds
    stretches = [text[start:end] for start, end in itertools.pairwise([0, *bounds, len(text)])]
    if vocabulary.composes and not unicodedata.is_normalized("NFC", text):
        stretches = [unicodedata.normalize("NFC", stretch) for stretch in stretches]
        if not unicodedata.is_normalized("NFC", "".join(stretches)):
            return None
    encoded = [_spelled(stretch, vocabulary.marks_spaces) for stretch in stretches]
    return b"".join(encoded), list(itertools.accumulate(map(len, encoded[:-1])))


def _positions(text: bytes, ids: NDArray[Any], vocabulary: _Vocabulary) -> tuple[Positions, Positions] | None:
    """Find where each token starts and ends; None if the sizes do not add up, as when the vocabulary lacks a byte."""
    sizes = vocabulary.sizes_bytes.take(ids)
    ends = sizes.cumsum()
    if not vocabulary.marks_spaces and ends[-1] == len(text):
        return ends - sizes, ends
    # Spaces were added after added tokens, or swallowed by them, so each stretch between two is fitted on its own.
    position, first, before = 0, 0, None
    most_added_spaces = 1 if vocabulary.marks_spaces else 0
    for at in [*np.flatnonzero(vocabulary.is_added.take(ids)).tolist(), len(ids)]:
        token = vocabulary.added[int(ids[at])] if at < len(ids) else None
        content = _spelled(token["content"], vocabulary.marks_spaces) if token else b""
        spelled = int(ends[at - 1] - (ends[first - 1] if first else 0)) if at > first else 0
        if before and before["rstrip"]:
            head = text[position : position + 4096].decode(errors="ignore")
            swallowed = len(head.encode()) - len(head.lstrip(_WHITE_SPACE).encode())
            sizes[first - 1] += swallowed
            position += swallowed
        found = text.find(content, position + max(spelled - most_added_spaces, 0)) if token else len(text)
        if found < 0:
            return None
        stretch = text[position:found]
        if token and token["lstrip"]:
            stretch = stretch.decode(errors="ignore").rstrip(_WHITE_SPACE).encode()
            sizes[at] += found - position - len(stretch)
        if vocabulary.marks_spaces and spelled == len(stretch) + 1:
            sizes[first] -= 1
        elif spelled != len(stretch):
            return None
        position, first, before = found + len(content), at + 1, token
    starts = sizes.cumsum() - sizes
    return starts, starts + np.maximum(sizes, 1)  # a space that was added belongs to the character after it
