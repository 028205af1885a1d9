"""A source's selected documents as records, in input order: what the `records` export shuffles and mixes.

An entry has numbered pieces for each split. PIECE.rows has a JSON array for each of the merged source's sequences, with
its standard columns and its fields. PIECE.index has a `ROW` for each.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from tokenblend.fs.checksums import FileSum
from tokenblend.hashing import key_of

GATHER_VERSION = 2
"""Raise it when the same input and options would give other records."""
ROWS, INDEX = ".rows", ".index"
PIECE_PATTERN = r"(train|valid)-\d+\.(rows|index)|job-\d+\.json"
ROW = np.dtype([("start_bytes", "<i8"), ("size_bytes", "<i8"), ("checksum", "<u8"), ("tokens", "<i8")])


class Shape(NamedTuple):
    """What a trainer tells records by. A file has one."""

    parts: tuple[str, ...]
    """The standard columns that every record has."""
    is_chat: bool

    def describe(self) -> str:
        names = ", ".join(f"`{part}`" for part in self.parts)
        if self.parts in (("text",), ("messages",)):
            return names
        return f"{names} as {'messages' if self.is_chat else 'text'}"


class Contents(msgspec.Struct):
    """What is known of some records without reading them."""

    shapes: list[Shape] = []
    columns: dict[str, list[str]] = {}
    fields: dict[str, list[str]] = {}
    """These two have the types of the values, as `export/record_types.py` names them."""
    has_dates: bool = False
    """Whether any text looks like a date."""
    notes: dict[str, int] = {}
    """How many records a run should warn of, by the reason."""

    @classmethod
    def of_all(cls, parts: Sequence["Contents"]) -> "Contents":
        return cls(
            shapes=sorted({shape for part in parts for shape in part.shapes}),
            columns=_all_types(part.columns for part in parts),
            fields=_all_types(part.fields for part in parts),
            has_dates=any(part.has_dates for part in parts),
            notes=dict(sum((Counter(part.notes) for part in parts), Counter[str]())),
        )

    @property
    def empty_fields(self) -> list[str]:
        return [name for name, types in self.fields.items() if types == ["null"]]


def _all_types(parts: Iterable[dict[str, list[str]]]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for types_by_name in parts:
        for name, types in types_by_name.items():
            found[name] = sorted({*found.get(name, ()), *types})
    return found


class Piece(msgspec.Struct):
    name: str
    records: int
    rows: FileSum
    index: FileSum

    @property
    def files(self) -> dict[str, FileSum]:
        return {self.name + ROWS: self.rows, self.name + INDEX: self.index}


class Gathered(msgspec.Struct):
    """The manifest of an entry, or the record of what one job has added to it."""

    name: str
    pieces: dict[str, list[Piece]]
    """By split."""
    contents: Contents
    fields: tuple[str, ...] = ()
    """The names of each row's fields, in their order. All the sources of a blend have the same."""

    @property
    def files(self) -> dict[str, FileSum]:
        return {name: file for split in self.pieces.values() for piece in split for name, file in piece.files.items()}

    @property
    def content_key(self) -> str:
        rows = [[piece.rows.pieces for piece in self.pieces[split]] for split in ("train", "valid")]
        return key_of(rows, self.fields)


def job_record_name(number: int) -> str:
    """Name the record that commits one job. It is there until the entry has its manifest."""
    return f"job-{number:05d}.json"
