"""Joins the chunks of a large segment's blocks into the one that the whole segment gives."""

import io
from collections import Counter
from collections.abc import Iterable

import numpy as np

from tokenblend.errors import DataError
from tokenblend.store.chunks import Chunk, Finding, Tally, chunk_of_payload, packed, with_prompts
from tokenblend.store.columns import COLUMNS, LOSS_MASK, Values

_MOST_PAYLOAD_BYTES = 288 << 20


def join_chunks(chunks: Iterable[Chunk]) -> Chunk:
    """Join the chunks of consecutive blocks. They are taken one at a time, so that their tokens are held only once."""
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
    for name in Tally.__struct_fields__:
        if type(getattr(total, name)) is int:
            setattr(total, name, getattr(total, name) + getattr(block, name))
