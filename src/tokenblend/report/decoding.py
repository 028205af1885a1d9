"""Decodes token ids to text, in stretches that are trained on or not."""

import functools
import itertools
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenblend.documents.kinds import RECORD_KINDS
from tokenblend.fs.folder import Folder
from tokenblend.store.prefixes import Document
from tokenblend.wording import counted

Decode = Callable[[list[int]], str]
_CHARACTER_TOKENS = 64
"""More than one character takes, even an emoji of a family with a token for each byte."""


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


class _Text:
    """The text of a document's first tokens, which can be cut wherever one of them starts."""

    def __init__(self, ids: NDArray[np.integer], decode: Decode, tokens: int) -> None:
        self.ids, self.decode = ids[: tokens + _CHARACTER_TOKENS].tolist(), decode
        self.whole = decode(self.ids)

    def between(self, start: int, end: int) -> str:
        return self.whole[self._offset(start) : self._offset(end)]

    def _offset(self, token: int) -> int:
        """Find the start of the character, as a reader sees it, in which a token starts."""
        if token >= len(self.ids):
            return len(self.whole)
        # From the start each time: a decoder drops the space before the first token that it is given.
        before = self.decode(self.ids[:token])
        offset = len(before if self.whole.startswith(before) else os.path.commonprefix([before, self.whole]))
        start = max(0, offset - 2 * _CHARACTER_TOKENS)
        return start + len("".join(_characters(self.whole[start : offset + 1])[:-1]))


def _characters(text: str) -> list[str]:
    """Split a text as a reader would: a letter keeps its accents, and an emoji its parts."""
    from tokenizers import Regex, pre_tokenizers

    return [piece for piece, _ in pre_tokenizers.Split(Regex(r"\X"), "isolated").pre_tokenize_str(text)]


def excerpt(text: str, most_chars: int) -> str:
    """End a text that was cut to `most_chars` on a whole character, and mark the cut."""
    return text if len(text) < most_chars else "".join(_characters(text)[:-1]) + "\u2026"


def decode_document(document: Document, decode: Decode, most_tokens: int, kind: str | None = None) -> Decoded:
    """`kind` is that of its source's records, if known. A long prompt loses its middle, so that the answer is shown."""
    tokens = len(document.ids)
    mask = np.ones(tokens, np.uint8) if document.mask is None else document.mask
    if kind and document.mask is not None and (titles := RECORD_KINDS[kind].titles(bool(mask.any()))):
        return _by_sides(document, titles, decode, most_tokens)
    prompt_tokens = int(mask.argmax()) if tokens > most_tokens else 0
    left_out = prompt_tokens - most_tokens // 2 if prompt_tokens > most_tokens * 3 // 4 else 0
    last = min(tokens, most_tokens + left_out)
    text, stretches = _Text(document.ids, decode, last), []
    for start, end in itertools.pairwise([0, *(np.flatnonzero(np.diff(mask[:last])) + 1).tolist(), last]):
        shown = text.between(start, end)
        if left_out and not start:
            head, tail = text.between(0, most_tokens // 4), text.between(most_tokens // 4 + left_out, end)
            shown = f"{head} [\u2026 {counted(left_out, 'token')} \u2026] {tail.removeprefix(' ')}"
        if shown:
            stretches.append(Stretch(shown, bool(mask[start])))
    return Decoded(tokens, stretches, last < tokens)


def _by_sides(document: Document, titles: tuple[str, ...], decode: Decode, most_tokens: int) -> Decoded:
    """Show the start of a prompt and of each answer under its title. The mask changes where one of them ends."""
    assert document.mask is not None
    sides = np.split(document.ids, np.flatnonzero(np.diff(document.mask, prepend=0))[: len(titles) - 1])
    lines = (
        f"[{title}] {_Text(ids, decode, most_tokens).between(0, most_tokens).strip()}"
        + " \u2026" * (len(ids) > most_tokens)
        for title, ids in zip(titles, sides, strict=False)
    )
    return Decoded(len(document.ids), [Stretch("\n".join(lines), True)], False)


def decode_ends(ends: list[list[int]], decode: Decode) -> str:
    """Decode a document's `ends_of`. The characters next to the gap may be incomplete, and are left out."""
    if len(ends) == 1:
        return decode(ends[0])
    head, tail = (_characters(decode(ids).strip("\ufffd")) for ids in ends)
    return "".join([*head[:-1], " \u2026 ", *tail[1:]])


def with_brackets(sample: Decoded) -> str:
    """Give the text with its masked stretches in brackets."""
    text = "".join(stretch.text if stretch.trained else f"\u27e6{stretch.text}\u27e7" for stretch in sample.stretches)
    return text + (" \u2026" if sample.cut else "")
