"""Joins the chunks of a large segment's blocks into the one that the whole segment gives."""

import io
from collections import Counter
from collections.abc import Iterable

import numpy as np

from tokenblend.errors import DataError
from tokenblend.store.chunks import Chunk, Finding, Tally, chunk_of_payload, with_prompts

_MOST_PAYLOAD_BYTES = 288 << 20


def join_chunks(chunks: Iterable[Chunk]) -> Chunk:
    """Join the chunks of consecutive blocks. They are taken one at a time, so that their tokens are held only once."""
    payload, tally, tokens = io.BytesIO(), Tally(), 0
    lengths, lines, ids, masks = [], [], [], {}
    prompts, has_prompts = [], False
    for chunk in chunks:
        index, body = chunk.index, chunk.ids
        if index.masked:
            masks[tokens] = chunk.mask
        if (tokens := tokens + len(body)) * body.itemsize > _MOST_PAYLOAD_BYTES:
            raise DataError(
                f"has rows that give over {_MOST_PAYLOAD_BYTES >> 20} MiB of ids in one chunk. Save it as JSON Lines."
            )
        payload.write(body.data)
        lengths.append(index.lengths)
        lines += (index.lines + tally.lines).tolist()
        ids.append(index.text_hashes)
        prompts.append(index.prompts)
        has_prompts |= bool(index.packed_prompts)
        _add_tally(tally, index.tally)
    if masks:
        mask = np.ones(tokens, np.uint8)
        for start, part in masks.items():
            mask[start : start + len(part)] = part
        payload.write(np.packbits(mask, bitorder="little").data)
    origins = (lines, np.concatenate(ids))
    joined = chunk_of_payload(
        payload.getvalue(), np.concatenate(lengths), bool(masks), index.dtype, index.engine, tally, *origins
    )
    return with_prompts(joined, np.concatenate(prompts) if has_prompts else None)


def _add_tally(total: Tally, block: Tally) -> None:
    dropped = Counter(total.dropped) + Counter(block.dropped)
    for bad in block.bad:
        total.reject(total.lines + bad.line, bad.reason)
    for kind, one in block.findings.items():
        total.findings.setdefault(kind, Finding(0, total.lines + one.line, one.detail)).count += one.count
    total.dropped, total.has_chat = dict(dropped), total.has_chat or block.has_chat
    for name in Tally.__struct_fields__:
        if type(getattr(total, name)) is int:
            setattr(total, name, getattr(total, name) + getattr(block, name))
