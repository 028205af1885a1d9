"""A document's content as its record holds it, and its id, which is the hash of that. No tokenizer moves either."""

from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenblend.documents.conversations import KWARGS_FIELD, system_fields
from tokenblend.documents.drafts import Draft, draft_records, only_texts
from tokenblend.documents.record_templates import compile_record_template
from tokenblend.documents.records import pick
from tokenblend.sources.segments import TokenRows
from tokenblend.store.chunks import Tally
from tokenblend.store.options import Recipe


def contents_of(data: bytes | TokenRows, recipe: Recipe, tally: Tally) -> dict[int, str]:
    """Give the content of each record of a segment that can be a document, by line."""
    assert isinstance(data, bytes)
    if (texts := only_texts(data, recipe, tally)) is not None:
        return dict(enumerate(texts))
    return {draft.line: content_of(draft, recipe) for draft in draft_records(data, recipe, tally)}


def content_of(draft: Draft, recipe: Recipe) -> str:
    """Give a text as it is, and a conversation or a pair as its values, one after another."""
    if (record := draft.record) is None:
        return draft.text
    templates = recipe.record_templates
    values = [
        compile_record_template(templates[field], field).render(record) if field in templates else pick(record, field)
        for field in recipe.fields
    ]
    if draft.is_chat:
        beside = (*system_fields(recipe.chat), recipe.chat.tools_field, KWARGS_FIELD)
        values = [*(pick(record, field) for field in beside), *values]
    return "\n".join(_leaves(values, []))


def _leaves(values: list[Any], found: list[str]) -> list[str]:
    """Walk values in an order that no file type changes: tables reorder keys, and fill in nulls."""
    for value in values:
        if type(value) is str:
            if value:
                found.append(value)
        elif isinstance(value, dict):
            _leaves([value[key] for key in sorted(value)], found)
        elif isinstance(value, list):
            _leaves(value, found)
        elif value not in (None, "", msgspec.UNSET):
            found.append(str(value))
    return found


def ids_of(contents: Iterable[str]) -> NDArray[np.uint64]:
    return np.fromiter(map(xxhash.xxh3_64_intdigest, map(str.encode, contents)), "<u8")


def ids_of_lines(drafts: list[Draft], lines: list[int], recipe: Recipe) -> NDArray[np.uint64]:
    by_line = {draft.line: draft for draft in drafts}
    return ids_of(content_of(by_line[line], recipe) for line in lines)
