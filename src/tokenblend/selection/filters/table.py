"""The table of filters. A selection is keyed, filtered, estimated and reported from it."""

from collections.abc import Mapping, Sequence
from typing import Any

from tokenblend.selection.filters.after import AlreadyUsed
from tokenblend.selection.filters.contaminated import Contaminated
from tokenblend.selection.filters.exclude import Excluded
from tokenblend.selection.filters.filter import Answer, ChunkFacts, Filter, Flags, Records, TextFilter, apply_filters
from tokenblend.selection.filters.length import TooShort
from tokenblend.selection.filters.where import FieldFilter, Where
from tokenblend.spec.model import Entry
from tokenblend.store.chunks import ChunkIndex
from tokenblend.store.options import Recipe

FILTERS: dict[str, type[Filter]] = {
    "where": Where,
    "min_document_tokens": TooShort,
    "exclude": Excluded,
    "decontaminate": Contaminated,
    "after": AlreadyUsed,
}
"""By the key of the blend file, whose value is the filter's one argument. Reasons count in this order."""


def filters_of(entry: Entry, pinned: Mapping[str, object] | None = None) -> dict[str, Filter]:
    """Make a source's filters, by their keys. Those that name other data are made only from its `pinned` form."""
    filters = {}
    for name, kind in FILTERS.items():
        setting = pinned[name] if pinned and name in pinned else getattr(entry, name, None)
        if setting is not None:
            make: Any = kind
            filters[name] = make(setting)
    return filters


def keys_that_dropped(dropped: Mapping[str, int]) -> list[str]:
    """Name the filters that dropped a document, given the counts by reason."""
    reasons = {"map": "mapped_out"} | {name: kind.reason for name, kind in FILTERS.items()}
    reasons["keep_best"] = "not_best"
    return [name for name, reason in reasons.items() if dropped.get(reason)]


def judge(
    filters: Sequence[Filter], index: ChunkIndex, records: Records, recipe: Recipe
) -> tuple[Flags, dict[str, int]]:
    """Apply filters, with no cache, to a chunk that was made from `where.matching_lines`."""
    filters = [filter for filter in filters if not isinstance(filter, FieldFilter)]
    answers: dict[type[Filter], Answer] = {
        type(filter): filter.examine(records, recipe) for filter in filters if isinstance(filter, TextFilter)
    }
    return apply_filters(filters, ChunkFacts(index, answers))
