"""One segment in, one chunk out."""

import io
import itertools
from collections.abc import Iterator

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenblend.documents.block_chunks import join_chunks
from tokenblend.documents.drafts import Draft, draft_records, only_texts
from tokenblend.documents.framing import Framer
from tokenblend.documents.identity import hashes_of_lines, ids_of
from tokenblend.documents.loss_masks import token_mask
from tokenblend.documents.records import BadRecordError
from tokenblend.documents.tokenizer.cuts import cut_places, most_uncut_bytes, most_whole_chars
from tokenblend.documents.tokenizer.engines import EXACT_BY_DEFINITION, Encoded, TokenizerFiles, load_engine, reference
from tokenblend.errors import DataError
from tokenblend.limits import LIMITS
from tokenblend.sources.large_lines import SpooledLines, blocks_of, is_large
from tokenblend.sources.segments import TokenRows
from tokenblend.store.chunks import Chunk, Tally, with_prompts
from tokenblend.store.options import Recipe

_CROSS_CHECK_CHARS = 4096
_MODELOPT_CHARS_PER_TOKEN = 8


def encode_segment(data: bytes | SpooledLines | TokenRows, recipe: Recipe, cross_check: bool) -> Chunk:
    """Tokenize one segment of a file into a chunk. The text of a DataError is meant to follow the file's name."""
    if isinstance(data, SpooledLines) or (isinstance(data, bytes) and is_large(data)):
        return join_chunks(_encode_block(block, recipe, cross_check and not line) for line, block in blocks_of(data))
    return _encode_block(data, recipe, cross_check)


def _encode_block(data: bytes | TokenRows, recipe: Recipe, cross_check: bool) -> Chunk:
    framer, prompts = Framer(recipe, tally := Tally()), None
    if isinstance(data, TokenRows):
        ids = _add_tokens(data, framer)[framer.lines]
    elif (texts := only_texts(data, recipe, tally)) and max(map(len, texts)) <= most_whole_chars(recipe.engine):
        tokens, offsets = _encode(texts, recipe, False, cross_check)
        framer.add_texts(tokens, offsets[:-1], offsets[1:])
        ids = ids_of(texts)[framer.lines]
    else:
        drafts = list(itertools.starmap(Draft, enumerate(texts))) if texts else draft_records(data, recipe, tally)
        _tokenize_drafts(drafts, framer, cross_check)
        ids, prompts = hashes_of_lines(drafts, framer.lines)
    return with_prompts(framer.chunk(recipe.engine, ids), prompts)


def _tokenize_drafts(drafts: list[Draft], framer: Framer, cross_check: bool) -> None:
    recipe, most_chars = framer.recipe, most_whole_chars(framer.recipe.engine)
    for is_long, run in itertools.groupby(drafts, lambda draft: len(draft.text) > most_chars):
        for batch in ([draft] for draft in run) if is_long else _batches(run):
            try:
                bodies = [_in_parts(batch[0], recipe, cross_check)] if is_long else _bodies(batch, recipe, cross_check)
            except BadRecordError as error:
                framer.tally.reject(batch[0].line, str(error))
                continue
            _frame_drafts(batch, bodies, framer)
            cross_check = False
    framer.tally.bad.sort(key=lambda bad: bad.line)


def _batches(drafts: Iterator[Draft]) -> Iterator[list[Draft]]:
    """Group drafts by size, since a template can make them far larger than their segment."""
    batch, chars = [], 0
    for draft in drafts:
        batch.append(draft)
        if (chars := chars + len(draft.text)) > LIMITS.tokenized_at_once_chars:
            yield batch
            batch, chars = [], 0
    if batch:
        yield batch


def _bodies(drafts: list[Draft], recipe: Recipe, cross_check: bool) -> list[bytes]:
    bodies = {
        is_chat: iter(_tokenize([one.text for one in drafts if one.is_chat == is_chat], recipe, is_chat, cross_check))
        for is_chat in (False, True)
    }
    return [next(bodies[draft.is_chat]) for draft in drafts]


def _in_parts(draft: Draft, recipe: Recipe, cross_check: bool) -> bytes:
    """Tokenize a long text part by part, which gives the same ids. See `documents/tokenizer/cuts.py`."""
    [text], body = _prepared([draft.text], recipe, draft.is_chat), io.BytesIO()
    if (places := cut_places(text, recipe.engine, TokenizerFiles.at(recipe.tokenizer_folder))) is None:
        raise BadRecordError(
            f"the text goes on for over {most_uncut_bytes(recipe.engine) >> 20} MiB with no place where this tokenizer "
            "can cut it, such as a space; split it into shorter records"
        )
    for start, end in itertools.pairwise(places):
        lead = text[start - 1 : start] if start else ""
        [part] = _tokenize([lead + text[start:end]], recipe, draft.is_chat, cross_check and not start)
        body.write(part[len(_tokenize([lead], recipe, draft.is_chat, False)[0]) if lead else 0 :])
        if body.tell() > LIMITS.document_tokens * np.dtype(recipe.dtype).itemsize:
            raise BadRecordError(f"the text has over {LIMITS.document_tokens:,} tokens; split it into shorter records")
    return body.getvalue()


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
    if recipe.shard_format == "llmc":
        bodies = framer.add_texts(ids, rows.starts, rows.ends)
    else:
        bodies = framer.bodies(ids, rows.starts, rows.ends)
        for line, body in enumerate(map(bytes, bodies)):
            framer.add(line, body, kept_ending=framer.eod if body.endswith(framer.eod) else b"")
    return np.fromiter(map(xxhash.xxh3_64_intdigest, bodies), "<u8", len(bodies))


def _frame_drafts(drafts: list[Draft], bodies: list[bytes], framer: Framer) -> None:
    """Give the framer each draft's ids, with its mask."""
    recipe = framer.recipe
    for draft, body in zip(drafts, bodies, strict=True):
        mask = None
        if draft.trained is not None:
            text = _prepared([draft.text], recipe, draft.is_chat)[0]
            try:
                mask = token_mask(recipe, text, body, draft.trained, draft.is_chat or recipe.parse_special_tokens)
            except BadRecordError as error:
                framer.tally.reject(draft.line, str(error))
                continue
        if draft.is_chat:
            framer.add(draft.line, body, mask)
        else:
            framer.add_text(draft.line, body, mask)


def _prepared(texts: list[str], recipe: Recipe, is_chat: bool) -> list[str]:
    if recipe.flatten_newlines and not is_chat:
        texts = [text.replace("\n", " ") for text in texts]
    if recipe.compat == "modelopt" and recipe.max_document_tokens and recipe.overlong != "split":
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
