"""One segment in, one chunk out."""

import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenblend.documents.framing import Framer
from tokenblend.documents.kinds import renderer_for
from tokenblend.documents.kinds.kind import RenderedText, ids_of
from tokenblend.documents.loss_masks import masks_at_once, token_mask, token_starts
from tokenblend.documents.records import BadRecordError, parse_records, split_lines
from tokenblend.documents.tokenizer.cuts import cut_points, most_uncut_bytes, most_whole_chars
from tokenblend.documents.tokenizer.engines import EXACT_BY_DEFINITION, Encoded, TokenizerFiles, load_engine, reference
from tokenblend.errors import DataError
from tokenblend.limits import LIMITS
from tokenblend.sources.record_lines import SpooledLines, blocks_of, is_large
from tokenblend.sources.segments import TokenRows
from tokenblend.store.chunks import Chunk, Finding, Tally, chunk_of_payload, packed, with_prompts
from tokenblend.store.columns import COLUMNS, LOSS_MASK, Values
from tokenblend.store.options import Recipe

_MOST_PAYLOAD_BYTES = 288 << 20
_CROSS_CHECK_CHARS = 4096
_MODELOPT_CHARS_PER_TOKEN = 8
_ID = re.compile("[0-9a-f]{16}")


def encode_segment(data: bytes | SpooledLines | TokenRows, recipe: Recipe, cross_check: bool) -> Chunk:
    """Tokenize one segment of a file into a chunk. The text of a DataError is meant to follow the file's name."""
    if isinstance(data, SpooledLines) or (isinstance(data, bytes) and is_large(data)):
        return _joined(_encode_block(block, recipe, cross_check and not line) for line, block in blocks_of(data))
    return _encode_block(data, recipe, cross_check)


def _encode_block(data: bytes | TokenRows, recipe: Recipe, cross_check: bool) -> Chunk:
    chunk = _tokenized_block(data, recipe, cross_check)
    return _with_stated_ids(chunk, data, recipe.id_field) if recipe.id_field and isinstance(data, bytes) else chunk


def _with_stated_ids(chunk: Chunk, data: bytes, field: str) -> Chunk:
    """Give the documents the ids that their records state. One that states none keeps the id of its content."""
    records, ids = parse_records(split_lines(data), True, (), Tally()), chunk.index.text_hashes.copy()
    for number, line in enumerate(chunk.index.lines.tolist()):
        stated = records.get(line, {}).get(field)
        if isinstance(stated, str) and _ID.fullmatch(stated):
            ids[number] = int(stated, 16)
    return Chunk(msgspec.structs.replace(chunk.index, packed_ids=ids.tobytes()), chunk.payload)


def _tokenized_block(data: bytes | TokenRows, recipe: Recipe, cross_check: bool) -> Chunk:
    framer = Framer(recipe, Tally())
    if isinstance(data, TokenRows):
        ids = _add_tokens(data, framer)
        return framer.chunk(recipe.engine, ids[framer.lines])
    renderer = renderer_for(recipe, framer.tally)
    texts = renderer.texts_at_once(data)
    if not texts:
        return _chunk_of(renderer.render_all(data), framer, cross_check)
    if max(map(len, texts)) > most_whole_chars(recipe.engine):
        return _chunk_of([RenderedText(line, text) for line, text in enumerate(texts)], framer, cross_check)
    # The usual case, which works on the whole batch.
    tokens, offsets = _encode(texts, recipe, False, cross_check)
    framer.add_texts(tokens, offsets[:-1], offsets[1:])
    return framer.chunk(recipe.engine, ids_of(texts)[framer.lines])


def _chunk_of(texts: list[RenderedText], framer: Framer, cross_check: bool) -> Chunk:
    """Tokenize texts, and give the chunk the id of each that is kept, and the keys of their prompts if any has one."""
    _add_rendered(texts, framer, cross_check)
    by_line = {rendered.line: rendered for rendered in texts}
    kept = [by_line[line] for line in framer.lines]
    prompts = None
    if any(rendered.has_prompt for rendered in kept):
        prompts = ids_of(prompt for rendered in kept for prompt in rendered.prompts())
    ids = ids_of(rendered.identity() for rendered in kept)
    return with_prompts(framer.chunk(framer.recipe.engine, ids), prompts)


def _add_rendered(texts: list[RenderedText], framer: Framer, cross_check: bool) -> None:
    recipe = framer.recipe
    most_chars = most_whole_chars(recipe.engine)
    for batch in _batches(texts, most_chars):
        first = batch[0]
        try:
            if len(first.text) > most_chars:
                bodies = [_in_parts(first, recipe, cross_check)]
            else:
                bodies = _bodies(batch, recipe, cross_check)
        except BadRecordError as error:
            framer.tally.reject(first.line, str(error))
            continue
        _frame(batch, bodies, framer)
        cross_check = False
    framer.tally.bad.sort(key=lambda bad: bad.line)


def _batches(texts: list[RenderedText], most_chars: int) -> Iterator[list[RenderedText]]:
    """Group texts by size, since a template can make them far larger than their segment. A long one goes alone."""
    batch: list[RenderedText] = []
    chars = 0
    for rendered in texts:
        is_long = len(rendered.text) > most_chars
        if batch and (is_long or chars > LIMITS.tokenized_at_once_chars):
            yield batch
            batch, chars = [], 0
        if is_long:
            yield [rendered]
        else:
            batch.append(rendered)
            chars += len(rendered.text)
    if batch:
        yield batch


def _bodies(batch: list[RenderedText], recipe: Recipe, cross_check: bool) -> list[bytes]:
    """Give each text's ids. Chat is tokenized apart from the rest, since its special tokens are parsed."""
    bodies = {}
    for is_chat in (False, True):
        texts = [rendered.text for rendered in batch if rendered.is_chat == is_chat]
        bodies[is_chat] = iter(_tokenize(texts, recipe, is_chat, cross_check))
    return [next(bodies[rendered.is_chat]) for rendered in batch]


def _in_parts(rendered: RenderedText, recipe: Recipe, cross_check: bool) -> bytes:
    """Tokenize a long text part by part, which gives the same ids. See `documents/tokenizer/cuts.py`."""
    [text] = _prepared([rendered.text], recipe, rendered.is_chat)
    cuts = cut_points(text, recipe.engine, TokenizerFiles.at(recipe.tokenizer_folder))
    if cuts is None:
        raise BadRecordError(
            f"the text goes on for over {most_uncut_bytes(recipe.engine) >> 20} MiB with no place where this tokenizer "
            "can cut it, such as a space; split it into shorter records"
        )
    body = io.BytesIO()
    for start, end in itertools.pairwise(cuts):
        # With the character before it, a part is not taken for the start of a text.
        lead = text[start - 1] if start else ""
        [part] = _tokenize([lead + text[start:end]], recipe, rendered.is_chat, cross_check and not start)
        lead_bytes = len(_tokenize([lead], recipe, rendered.is_chat, False)[0]) if lead else 0
        body.write(part[lead_bytes:])
        if body.tell() > LIMITS.document_tokens * np.dtype(recipe.dtype).itemsize:
            raise BadRecordError(f"the text has over {LIMITS.document_tokens:,} tokens; split it into shorter records")
    return body.getvalue()


def cut_text(text: str, recipe: Recipe, token_counts: list[int]) -> list[str]:
    """Cut a plain text after each of so many of its own tokens."""
    if len(text) > most_whole_chars(recipe.engine):
        ids = _in_parts(RenderedText(0, text), recipe, cross_check=False)
    else:
        [ids] = _tokenize([text], recipe, is_chat=False, cross_check=False)
    [text], tokens = _prepared([text], recipe, is_chat=False), len(ids) // np.dtype(recipe.dtype).itemsize
    within = [count for count in token_counts if count < tokens]
    cuts = token_starts(recipe, text, ids, within) if within else []
    cuts += [len(text)] * (len(token_counts) - len(within))
    return [text[start:end] for start, end in itertools.pairwise([0, *cuts, len(text)])]


def _add_tokens(rows: TokenRows, framer: Framer) -> NDArray[np.uint64]:
    """Give the framer each row, and return the rows' ids."""
    recipe, ids = framer.recipe, rows.ids
    if len(ids):
        has_negative = ids.dtype.kind == "i" and ids.min() < 0
        extreme = ids.min() if has_negative else ids.max()
        if not 0 <= extreme <= recipe.highest_id:
            raise DataError(
                f"holds the token id {extreme}, and the tokenizer's go from 0 to {recipe.highest_id}. "
                "Check `tokenized_with`."
            )
    ids = ids.astype(recipe.dtype, copy=False)
    if recipe.shard_format == "llmc":
        bodies = framer.add_texts(ids, rows.starts, rows.ends)
    else:
        bodies = framer.bodies(ids, rows.starts, rows.ends)
        for line, body in enumerate(map(bytes, bodies)):
            framer.add(line, body, kept_ending=framer.eod if body.endswith(framer.eod) else b"")
    return np.fromiter(map(xxhash.xxh3_64_intdigest, bodies), "<u8", len(bodies))


def _frame(batch: list[RenderedText], bodies: list[bytes], framer: Framer) -> None:
    """Give the framer each text's ids, with its loss mask."""
    recipe = framer.recipe
    # Only a mask needs the text again.
    texts = ["" if each.trained is None else _prepared([each.text], recipe, each.is_chat)[0] for each in batch]
    masks = masks_at_once(recipe, texts, bodies, [rendered.trained for rendered in batch])
    for rendered, text, body, mask in zip(batch, texts, bodies, masks, strict=True):
        if mask is None and rendered.trained is not None:
            try:
                mask = token_mask(recipe, text, body, rendered.trained, rendered.is_chat or recipe.parse_special_tokens)
            except BadRecordError as error:
                framer.tally.reject(rendered.line, str(error))
                continue
        if rendered.is_chat:
            framer.add(rendered.line, body, mask)
        else:
            framer.add_text(rendered.line, body, mask)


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


def _joined(chunks: Iterable[Chunk]) -> Chunk:
    """Join the chunks of a large segment's blocks. They come one at a time, so that their tokens are held only once."""
    payload, tally, tokens = io.BytesIO(), Tally(), 0
    lengths, lines, ids = [], [], []
    values_by_start: dict[str, dict[int, Values]] = {}
    prompts, has_prompts = [], False
    for chunk in chunks:
        index, documents = chunk.index, chunk.documents
        for name, values in documents.columns.items():
            values_by_start.setdefault(name, {})[tokens] = values.copy()  # a view would keep the block's ids
        tokens += len(documents.ids)
        if tokens * documents.ids.itemsize > _MOST_PAYLOAD_BYTES:
            raise DataError(
                f"has rows that give over {_MOST_PAYLOAD_BYTES >> 20} MiB of ids in one chunk. Save it as JSON Lines."
            )
        payload.write(documents.ids.data)
        lengths.append(index.lengths)
        lines += (index.lines + tally.lines).tolist()
        ids.append(index.text_hashes)
        prompts.append(index.prompts)
        has_prompts |= bool(index.packed_prompts)
        _add_tally(tally, index.tally)
    names = sorted(values_by_start, key=lambda name: name != LOSS_MASK.name)  # a payload has the mask first
    for name in names:
        column = COLUMNS[name]
        whole = column.full(tokens, column.fill)
        for start, values in values_by_start[name].items():
            whole[start : start + len(values)] = values
        payload.write(packed(column, whole))
    joined = chunk_of_payload(
        payload.getvalue(), np.concatenate(lengths), names, index.dtype, index.engine, tally, lines, np.concatenate(ids)
    )
    return with_prompts(joined, np.concatenate(prompts) if has_prompts else None)


def _add_tally(total: Tally, block: Tally) -> None:
    dropped = Counter(total.dropped) + Counter(block.dropped)
    for bad in block.bad:
        total.reject(total.lines + bad.line, bad.reason)
    for kind, finding in block.findings.items():
        total.findings.setdefault(kind, Finding(0, total.lines + finding.line, finding.detail)).count += finding.count
    total.dropped, total.has_chat = dict(dropped), total.has_chat or block.has_chat
    total.full_lines += [total.lines + line for line in block.full_lines]
    for name in Tally.__struct_fields__:
        if type(getattr(total, name)) is int:
            setattr(total, name, getattr(total, name) + getattr(block, name))
