"""Decodes token ids to text, in stretches that are trained on or not."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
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
    """Load a function from ids to text. It prints the ids themselves for a tokenizer with no tokenizer.json."""
    raw = saved_tokenizer.read_if_there("tokenizer.json")
    return as_numbers if raw is None else _decoder_of(raw)


@functools.lru_cache(maxsize=2)
def _decoder_of(tokenizer_json: bytes) -> Decode:
    from tokenizers import Tokenizer

    # Merges take most of the time to load, and decoding needs none.
    structure = msgspec.json.decode(tokenizer_json, type=dict[str, msgspec.Raw])
    model = msgspec.json.decode(structure["model"], type=dict[str, msgspec.Raw])
    without_merges = {key: [] if key == "merges" else value for key, value in model.items()}
    tokenizer = Tokenizer.from_buffer(msgspec.json.encode(structure | {"model": without_merges}))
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
