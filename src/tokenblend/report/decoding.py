"""Decodes token ids to text, in stretches that are trained on or not."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from tokenblend.documents.kinds import RECORD_KINDS
from tokenblend.fs.folder import Folder
from tokenblend.store.prefixes import Document

Decode = Callable[[list[int]], str]


@dataclass(frozen=True)
class Stretch:
    text: str
    trained: bool


@dataclass(frozen=True)
class Decoded:
    tokens: int | None
    """None for a record, which is shown as it is written."""
    stretches: list[Stretch]
    cut: bool


class _AddedToken(msgspec.Struct):
    id: int
    content: str


class _Model(msgspec.Struct):
    vocab: dict[str, int] | list[tuple[str, float]]


class _Saved(msgspec.Struct):
    """What decoding needs of a tokenizer.json."""

    model: _Model
    added_tokens: list[_AddedToken] = []
    decoder: Any = None


def as_numbers(ids: list[int]) -> str:
    return "".join(f"{id} " for id in ids)


def load_decoder(saved_tokenizer: Folder) -> Decode:
    """Load a function from ids to text. It prints the ids themselves for a tokenizer with no tokenizer.json."""
    raw = saved_tokenizer.read_if_there("tokenizer.json")
    return as_numbers if raw is None else _decoder_of(raw)


@functools.lru_cache(maxsize=2)
def _decoder_of(tokenizer_json: bytes) -> Decode:
    """Decode as `Tokenizer.decode` does, without building the model, which takes ten times as long."""
    from tokenizers import Tokenizer

    saved = msgspec.json.decode(tokenizer_json, type=_Saved)
    vocab = saved.model.vocab
    tokens = (
        {id: token for token, id in vocab.items()} if isinstance(vocab, dict) else dict(enumerate(t for t, _ in vocab))
    )
    tokens |= {added.id: added.content for added in saved.added_tokens}
    empty = {"type": "WordLevel", "vocab": {}, "unk_token": ""}
    decoder = Tokenizer.from_buffer(msgspec.json.encode({"model": empty, "decoder": saved.decoder})).decoder
    join = decoder.decode if decoder else " ".join
    return lambda ids: join([tokens[id] for id in ids if id in tokens])


def decode_document(document: Document, decode: Decode, most_tokens: int, kind: str | None = None) -> Decoded:
    """`kind` is that of its source's records, if known."""
    if kind and document.mask is not None and (titles := RECORD_KINDS[kind].titles(bool(document.mask.any()))):
        return _by_sides(document, titles, decode, most_tokens)
    ids = document.ids[:most_tokens].tolist()
    mask = np.ones(len(ids), np.uint8) if document.mask is None else document.mask[:most_tokens]
    stretches, shown = [], ""
    for start, end in itertools.pairwise([0, *(np.flatnonzero(np.diff(mask)) + 1), len(ids)] if ids else []):
        # From the start each time: a decoder drops the space before the first token that it is given.
        text = decode(ids[:end])
        stretches.append(
            Stretch(text[len(shown) :] if text.startswith(shown) else decode(ids[start:end]), bool(mask[start]))
        )
        shown = text
    return Decoded(len(document.ids), stretches, len(ids) < len(document.ids))


def _by_sides(document: Document, titles: tuple[str, ...], decode: Decode, most_tokens: int) -> Decoded:
    """Show the start of a prompt and of each answer under its title. The mask changes where one of them ends."""
    assert document.mask is not None
    sides = np.split(document.ids, np.flatnonzero(np.diff(document.mask, prepend=0))[: len(titles) - 1])
    texts = (decode(ids[:most_tokens].tolist()).rstrip() + " \u2026" * (len(ids) > most_tokens) for ids in sides)
    text = "\n".join(f"[{title}] {text.lstrip()}" for title, text in zip(titles, texts, strict=False))
    return Decoded(len(document.ids), [Stretch(text, True)], False)


def with_brackets(sample: Decoded) -> str:
    """Give the text with its masked stretches in brackets."""
    text = "".join(stretch.text if stretch.trained else f"\u27e6{stretch.text}\u27e7" for stretch in sample.stretches)
    return text + (" \u2026" if sample.cut else "")
