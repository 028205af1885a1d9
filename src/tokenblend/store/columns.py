"""Documents as arrays, and the table of the columns that they may have beside their ids."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from tokenblend.arrays import Integers, bounds_of

if TYPE_CHECKING:
    from tokenblend.spec.model import Entry

Values = NDArray[Any]
"""A column's values, with the tokens on the first axis."""


@dataclass(frozen=True, kw_only=True)
class Column:
    """A value for each token. A merged source keeps it in PREFIX.NAME, as a bare array."""

    name: str
    dtype: str
    shape: tuple[int, ...] = ()
    """Of one token's value."""
    fill: float
    """The value of every token in a source that lacks the column."""
    padding: float = 0
    is_flag: bool = False
    """Its values are 0 or 1, so a chunk holds them as bits."""
    compute: Callable[["Documents"], Values] | None = None
    """Give the values of newly encoded documents. A token's value may depend only on its own document."""
    wanted_by: Callable[["Entry"], bool] = lambda _: True
    """Tell whether to compute it for a source."""
    version: int = 1
    """Raise it when the same documents would get other values, or another dtype or shape."""

    @property
    def suffix(self) -> str:
        return f".{self.name}"

    @property
    def token_dtype(self) -> np.dtype:
        """One token's value as a single item, so that numpy gives arrays of it the column's shape."""
        return np.dtype((self.dtype, self.shape))

    @property
    def token_bytes(self) -> int:
        return np.dtype(self.dtype).itemsize * math.prod(self.shape)

    def full(self, tokens: int, value: float) -> Values:
        return np.full((tokens, *self.shape), value, self.dtype)


LOSS_MASK = Column(name="mask", dtype="u1", fill=1, is_flag=True)
"""1 where the token is trained on. It follows from the record's turns, so it is made with the ids."""

IGNORED_LABEL = -100
"""What PyTorch's losses take for a token that is not trained on."""

COLUMNS = {column.name: column for column in [LOSS_MASK]}


def columns_to_compute(entry: "Entry") -> dict[str, int]:
    """Give the version of each column that is computed for a source, by name."""
    return {name: column.version for name, column in COLUMNS.items() if column.compute and column.wanted_by(entry)}


def in_table_order(names: Iterable[str]) -> list[str]:
    """List each name once, and leave out what is no column."""
    given = set(names)
    return [name for name in COLUMNS if name in given]


@dataclass(frozen=True)
class Documents:
    """Documents end to end."""

    lengths: Integers
    ids: NDArray[np.integer]
    columns: Mapping[str, Values]
    """By name. A column that is absent has its fill everywhere."""

    def __len__(self) -> int:
        return len(self.lengths)

    @functools.cached_property
    def bounds(self) -> Integers:
        """Give where each document starts, and where the last one ends."""
        return bounds_of(self.lengths)

    @property
    def mask(self) -> NDArray[np.uint8] | None:
        """The loss mask. None means that every token is trained on."""
        return self.columns.get(LOSS_MASK.name)

    def values(self, column: Column) -> Values:
        """Give a column's values, or its fill."""
        if column.name in self.columns:
            return self.columns[column.name]
        return column.full(len(self.ids), column.fill)

    def __getitem__(self, documents: slice) -> Self:
        first, stop, _ = documents.indices(len(self))
        tokens = slice(self.bounds[first], self.bounds[stop])
        return self._subset(documents, lambda values: values[tokens])

    def where(self, is_kept: NDArray[np.bool_]) -> Self:
        tokens = np.repeat(is_kept, self.lengths)
        return self._subset(is_kept, lambda values: values[tokens])

    def take(self, order: NDArray[np.integer]) -> Self:
        """Give the documents with these numbers, of which there is at least one."""
        ranges = list(map(slice, self.bounds[order].tolist(), self.bounds[order + 1].tolist()))
        return self._subset(order, lambda values: np.concatenate([values[tokens] for tokens in ranges]))

    def _subset(self, documents: slice | NDArray[Any], tokens_of: Callable[[Values], Values]) -> Self:
        columns = {name: tokens_of(values) for name, values in self.columns.items()}
        return replace(self, lengths=self.lengths[documents], ids=tokens_of(self.ids), columns=columns)

    def padded(self, lengths: Integers, pad_id: int) -> Self:
        """Lengthen the documents with tokens that are not trained on."""
        runs = np.column_stack([self.lengths, lengths - self.lengths]).ravel()
        is_own = np.repeat(np.tile([True, False], len(self)), runs)
        ids = np.full(len(is_own), pad_id, np.int32)
        ids[is_own] = self.ids
        columns = {}
        for name in in_table_order([LOSS_MASK.name, *self.columns]):
            column = COLUMNS[name]
            columns[name] = column.full(len(is_own), column.padding)
            columns[name][is_own] = self.columns.get(name, column.fill)
        return replace(self, lengths=lengths, ids=ids, columns=columns)


def joined_columns(groups: Sequence[Documents]) -> dict[str, Values]:
    """Put each column that any of the groups has end to end."""
    names = in_table_order(name for documents in groups for name in documents.columns)
    return {name: np.concatenate([documents.values(COLUMNS[name]) for documents in groups]) for name in names}
