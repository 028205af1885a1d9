"""One segment in, one chunk out."""

import itertools

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenblend.documents.drafts import Draft, draft_records, only_texts
from tokenblend.documents.framing import Framer
from tokenblend.documents.identity import ids_of, ids_of_lines
from tokenblend.documents.masks import token_mask
from tokenblend.errors import DataError
from tokenblend.sources.segments import TokenRows
from tokenblend.store.chunks import Chunk, Tally
from tokenblend.store.options import Recipe
from tokenblend.tokenizer.engines import EXACT_BY_DEFINITION, Encoded, TokenizerFiles, load_engine, reference

_CROSS_CHECK_CHARS = 4096
_MODELOPT_CHARS_PER_TOKEN = 8


def encode_segment(data: bytes | TokenRows, recipe: Recipe, cross_check: bool) -> Chunk:
    """Tokenize one segment of a file into a chunk. The text of a DataError is meant to follow the file's name."""
    framer = Framer(recipe, tally := Tally())
    if isinstance(data, TokenRows):
        ids = _add_tokens(data, framer)[framer.lines]
    elif (texts := only_texts(data, recipe, tally)) is not None:
        tokens, offsets = _encode(texts, recipe, False, cross_check)
        framer.add_texts(tokens, offsets[:-1], offsets[1:])
        ids = ids_of(texts)[framer.lines]
    else:
        tokenize_drafts(drafts := draft_records(data, recipe, tally), framer, cross_check)
        ids = ids_of_lines(drafts, framer.lines, recipe)
    return framer.chunk(recipe.engine, ids)


def tokenize_drafts(drafts: list[Draft], framer: Framer, cross_check: bool) -> None:
    bodies = {
        is_chat: iter(
            _tokenize([one.text for one in drafts if one.is_chat == is_chat], framer.recipe, is_chat, cross_check)
        )
        for is_chat in (False, True)
    }
    frame_drafts(drafts, [next(bodies[draft.is_chat]) for draft in drafts], framer)


def _add_tokens(rows: TokenRows, framer: Framer) -> NDArray[np.uint64]:
    """Give the framer each row, and return the rows' ids."""
    recipe, ids = framer.recipe, rows.ids
    if (
        len(ids)
        and not 0 <= (id := ids.min() if ids.dtype.kind == "i" and ids.min() < 0 else ids.max()) <= recipe.highest_id
    ):
        raise DataError(
            f"holds the token id {id}, and the tokenizer's go from 0 to {recipe.highest_id}. Check `tokenized_with`."
        )
    ids = ids.astype(recipe.dtype, copy=False)
    bodies = framer.bodies(ids, rows.starts, rows.ends)
    if recipe.shard_format == "llmc":
        framer.add_texts(ids, rows.starts, rows.ends)
    else:
        for line, body in enumerate(map(bytes, bodies)):
            framer.add(line, body, kept_ending=framer.eod if body.endswith(framer.eod) else b"")
    return np.fromiter(map(xxhash.xxh3_64_intdigest, bodies), "<u8", len(bodies))


def frame_drafts(drafts: list[Draft], bodies: list[bytes], framer: Framer) -> None:
    """Give the framer each draft's ids, with its mask."""
    recipe = framer.recipe
    for draft, body in zip(drafts, bodies, strict=True):
        mask = None
        if draft.trained is not None:
            text = _prepared([draft.text], recipe, draft.is_chat)[0]
            mask = token_mask(recipe, text, body, draft.trained, draft.is_chat or recipe.parse_special_tokens)
        if draft.is_chat:
            framer.add(draft.line, body, mask)
        else:
            framer.add_text(draft.line, body, mask)


def _prepared(texts: list[str], recipe: Recipe, is_chat: bool) -> list[str]:
    if recipe.flatten_newlines and not is_chat:
        texts = [text.replace("\n", " ") for text in texts]
    if recipe.compat == "modelopt" and recipe.max_document_tokens:
        texts = [text[: recipe.max_document_tokens * _MODELOPT_CHARS_PER_TOKEN] for text in texts]
    return texts


def _tokenize(texts: list[str], recipe: Recipe, is_chat: bool, cross_check: bool) -> list[bytes]:
    if not texts:
        return []
    ids, offsets = _encode(texts, recipe, is_chat, cross_check)
    flat = ids.astype(recipe.dtype).tobytes()
    return [flat[start:end] for start, end in itertools.pairwise((offsets * np.dtype(recipe.dtype).itemsize).tolist())]


def _encode(texts: list[str], recipe: Recipe, is_chat: bool, cross_check: bool) -> Encoded:
    texts, parse = _prepared(texts, recipe, is_chat), is_chat or recipe.parse_special_tokens
    files = TokenizerFiles.at(recipe.tokenizer_folder)
    ids, offsets = load_engine(recipe.engine, files).encode(texts, parse)
    if cross_check and recipe.engine not in EXACT_BY_DEFINITION:
        # The reference is 100 times slower, so of a long text only the start is checked.
        number = len(ids) % len(texts)
        sample = texts[number][:_CROSS_CHECK_CHARS]
        whole = sample == texts[number]
        made = (
            ids[offsets[number] : offsets[number + 1]]
            if whole
            else load_engine(recipe.engine, files).encode([sample], parse)[0]
        )
        if not np.array_equal(made, reference(files).encode([sample], parse)[0]):
            raise DataError(
                f"holds a text on which {recipe.engine} and tokenizers disagree ({sample[:60]!r}). "
                "Set `engine: reference`, and please report it."
            )
    return ids, offsets
