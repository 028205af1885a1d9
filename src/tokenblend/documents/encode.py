"""One segment in, one chunk out."""

import itertools

import numpy as np

from tokenblend.documents.drafts import Draft, Drafter, is_conversation_as_text
from tokenblend.documents.framing import Framer
from tokenblend.documents.masks import token_mask
from tokenblend.documents.records import parse_records, plain_texts, split_lines
from tokenblend.errors import DataError
from tokenblend.sources.segments import TokenRows
from tokenblend.store.chunks import Chunk, Tally, build_chunk
from tokenblend.store.options import Recipe
from tokenblend.tokenizer.engines import EXACT_BY_DEFINITION, TokenizerFiles, load_engine, reference

_CROSS_CHECK_CHARS = 4096
_MODELOPT_CHARS_PER_TOKEN = 8


def encode_segment(data: bytes | TokenRows, recipe: Recipe, cross_check: bool) -> Chunk:
    """A DataError's text follows the file's name."""
    tally = Tally()
    framer, drafter = Framer(recipe, tally), Drafter(recipe, tally)
    if isinstance(data, TokenRows):
        _add_tokens(data, framer)
    else:
        field, *others = recipe.fields
        texts = None if others else plain_texts(data, field)
        if texts and (field == "text" or not any(is_conversation_as_text(field, text) for text in texts)):
            tally.lines = len(texts)
            framer.add_texts(_tokenize(texts, recipe, False, cross_check))
        else:
            tally.lines = len(lines := split_lines(data))
            records = parse_records(lines, data.endswith(b"\n"), recipe.fields, tally)
            _add_drafts(drafter.drafts(records), framer, cross_check)
    return build_chunk(framer.documents, framer.all_masks(), recipe.dtype, recipe.engine, tally)


def _add_tokens(rows: TokenRows, framer: Framer) -> None:
    recipe, ids = framer.recipe, rows.ids
    if (
        len(ids)
        and not 0 <= (id := ids.min() if ids.dtype.kind == "i" and ids.min() < 0 else ids.max()) <= recipe.highest_id
    ):
        raise DataError(
            f"holds the token id {id}, and the tokenizer's go from 0 to {recipe.highest_id}. Check `tokenized_with`."
        )
    flat = ids.astype(recipe.dtype, copy=False).tobytes()
    bounds = zip((rows.starts * framer.width).tolist(), (rows.ends * framer.width).tolist(), strict=True)
    bodies = [flat[start:end] for start, end in bounds]
    if recipe.shard_format == "llmc":
        framer.add_texts(bodies)
    else:
        for body in bodies:
            framer.add(body, kept_ending=framer.eod if body.endswith(framer.eod) else b"")


def _add_drafts(drafts: list[Draft], framer: Framer, cross_check: bool) -> None:
    recipe = framer.recipe
    bodies = {
        is_chat: iter(
            _tokenize([draft.text for draft in drafts if draft.is_chat == is_chat], recipe, is_chat, cross_check)
        )
        for is_chat in (False, True)
    }
    for draft in drafts:
        body, mask = next(bodies[draft.is_chat]), None
        if draft.trained is not None:
            text = _prepared([draft.text], recipe, draft.is_chat)[0]
            mask = token_mask(recipe, text, body, draft.trained, draft.is_chat or recipe.parse_special_tokens)
        if draft.is_chat:
            framer.add(body, mask)
        else:
            framer.add_text(body, mask)


def _prepared(texts: list[str], recipe: Recipe, is_chat: bool) -> list[str]:
    if recipe.flatten_newlines and not is_chat:
        texts = [text.replace("\n", " ") for text in texts]
    if recipe.compat == "modelopt" and recipe.max_document_tokens:
        texts = [text[: recipe.max_document_tokens * _MODELOPT_CHARS_PER_TOKEN] for text in texts]
    return texts


def _tokenize(texts: list[str], recipe: Recipe, is_chat: bool, cross_check: bool) -> list[bytes]:
    if not texts:
        return []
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
    flat = ids.astype(recipe.dtype).tobytes()
    return [flat[start:end] for start, end in itertools.pairwise((offsets * np.dtype(recipe.dtype).itemsize).tolist())]
