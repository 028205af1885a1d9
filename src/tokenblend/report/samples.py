"""Token ids back to text, in stretches that are trained on or not."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tokenblend.formats.documents import Document
from tokenblend.fs.folder import Folder

Decode = Callable[[list[int]], str]


@dataclass(frozen=True)
class TextSpan:
    text: str
    trained: bool


@dataclass(frozen=True)
class Decoded:
    tokens: int
    stretches: list[TextSpan]
    cut: bool


def as_numbers(ids: list[int]) -> str:
    return "".join(f"{id} " for id in ids)


def load_decoder(saved_tokenizer: Folder) -> Decode:
    """Falls back to printing ids for a tokenizer that has no tokenizer.json."""
    from tokenizers import Tokenizer

    raw = saved_tokenizer.read_if_there("tokenizer.json")
    if raw is None:
        return as_numbers
    tokenizer = Tokenizer.from_buffer(raw)
    return lambda ids: tokenizer.decode(ids, skip_special_tokens=False)


def decode_document(document: Document, decode: Decode, most_tokens: int) -> Decoded:
    ids = document.ids[:most_tokens].tolist()
    mask = np.ones(len(ids), np.uint8) if document.mask is None else document.mask[:most_tokens]
    stretches, shown = [], ""
    for start, end in itertools.pairwise([0, *(np.flatnonzero(np.diff(mask)) + 1), len(ids)] if ids else []):
        # From the start each time: a decoder drops the space before the first token that it is given.
        text = decode(ids[:end])
        stretches.append(
            TextSpan(text[len(shown) :] if text.startswith(shown) else decode(ids[start:end]), bool(mask[start]))
        )
        shown = text
    return Decoded(len(document.ids), stretches, len(ids) < len(document.ids))
