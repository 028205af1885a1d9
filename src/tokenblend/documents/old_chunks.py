"""Checks chunks that were stored under the first rules for reading records, without tokenizing them again.

Those chunks share their keys with today's, and most are still right. They are the ones without lines and ids.
"""

import functools
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

from tokenblend.documents.drafts import Draft, draft_segment
from tokenblend.documents.encode import encode_segment, frame_drafts, tokenize_drafts
from tokenblend.documents.framing import Framer
from tokenblend.documents.identity import ids_of_lines
from tokenblend.sources.segments import TokenRows
from tokenblend.store.chunks import Chunk, ChunkIndex, Tally, with_origins
from tokenblend.store.options import Recipe
from tokenblend.store.tokenizers import BACKEND
from tokenblend.tokenizer.engines import TokenizerFiles


def renew(
    data: bytes | TokenRows, recipe: Recipe, index: ChunkIndex, load: Callable[[], Chunk]
) -> Chunk | ChunkIndex | None:
    """Give a fuller index if the chunk is right, a chunk to store in its place, or None if it must be tokenized."""
    if isinstance(data, TokenRows):
        return encode_segment(data, recipe, cross_check=False).index
    tally, old = Tally(), index.tally
    drafts = draft_segment(data, recipe, tally)
    if tally.has_chat or old.has_chat:
        return _rebuilt(drafts, recipe, tally, load()) if tally.has_chat and old.has_chat else None
    # A record that is a text under both rules is the same text, so only the set of bad records can differ.
    if tally.dropped.get("bad") != old.dropped.get("bad") or [one.line for one in tally.bad] != [
        one.line for one in old.bad
    ]:
        return None
    if Framer(recipe, tally).avoids_doubles and _may_have_doubles(load(), recipe):
        return None
    if (lines := _kept_lines(drafts, recipe, len(index.lengths))) is None:
        return None
    fuller = msgspec.structs.replace(
        old, findings=tally.findings, size_bytes=tally.size_bytes, bad_bytes=tally.bad_bytes
    )
    noted = msgspec.structs.replace(index, tally=fuller)
    return with_origins(noted, lines, ids_of_lines(drafts, lines, recipe))


def _kept_lines(drafts: list[Draft], recipe: Recipe, documents: int) -> list[int] | None:
    """Find which records became documents. If tokens dropped some, try the longest and shortest until all show."""
    kept, untried = {draft.line for draft in drafts}, sorted(drafts, key=lambda draft: len(draft.text))
    while len(kept) > documents and untried:
        batch, untried = untried[:1] + untried[1:][-7:], untried[1:-7]
        tokenize_drafts(batch, framer := Framer(recipe, Tally()), cross_check=False)
        if framer.tally.bad:  # past a limit that the chunk's release did not have
            return None
        kept -= {draft.line for draft in batch} - set(framer.lines)
    return sorted(kept) if len(kept) == documents else None


def _documents(chunk: Chunk) -> list[Any]:
    return np.split(chunk.ids, np.cumsum(chunk.index.lengths))[:-1]


def _may_have_doubles(chunk: Chunk, recipe: Recipe) -> bool:
    """Say whether a text spelled out the BOS or EOS that the tokenizer adds, and so got two."""
    tally, framer = chunk.index.tally, Framer(recipe, Tally())
    starts = (framer.prefix * 2,) if framer.prefix else ()
    ends = (framer.suffix * 2, framer.suffix * 2 + framer.eod) if framer.suffix else ()
    documents = (ids.tobytes() for ids in _documents(chunk))
    was_cut = bool(tally.truncated or tally.dropped.get("too_long"))
    return was_cut or any(one.startswith(starts) or one.endswith(ends) for one in documents)


def _rebuilt(drafts: list[Draft], recipe: Recipe, tally: Tally, old: Chunk) -> Chunk | None:
    """Build today's chunk from the stored ids, if they decode to today's renderings."""
    files = TokenizerFiles.at(recipe.tokenizer_folder)
    if old.index.tally.truncated or files.folder.size_bytes(BACKEND) is None:
        return None
    documents = _documents(old)
    texts = _decoder(files).decode_batch([ids.tolist() for ids in documents], skip_special_tokens=False)
    known = {text: ids.tobytes() for text, ids in zip(texts, documents, strict=True)}
    for draft in drafts:
        if draft.trained == []:
            tally.drop("no_trainable_tokens")
    drafts = [draft for draft in drafts if draft.trained != []]
    if not all(draft.is_chat and draft.text in known for draft in drafts):
        return None
    framer = Framer(recipe, tally)
    frame_drafts(drafts, [known[draft.text] for draft in drafts], framer)
    return framer.chunk(old.index.engine, ids_of_lines(drafts, framer.lines, recipe))


@functools.lru_cache(maxsize=1)
def _decoder(files: TokenizerFiles) -> Any:
    from tokenizers import Tokenizer

    return Tokenizer.from_buffer(files.backend)
