"""Defines a sweep's index.json, which also remembers the weights that each name stands for."""

import json

import msgspec

from tokenblend.fs.folder import Folder
from tokenblend.store.layout import SWEEP_INDEX

WEIGHTS, GIVEN_WEIGHTS, PAGE = "weights.csv", "weights.given.csv", "report.html"


class Entry(msgspec.Struct, kw_only=True):
    name: str
    output_dir: str | None = None
    version: str | None = None
    content_id: str | None = None
    seed: int | None = None
    """For the model."""
    is_baseline: bool = False
    weights: dict[str, float]
    trainer_arguments: dict[str, str] = {}
    asked: dict[str, float] | None = None
    """The shares before limits and rounding. Earlier releases did not record them."""
    repeat: int = 0
    """How many variants had asked for those before it."""
    drawn_with: str | None = None
    """A key of the seed and of the weights that it was drawn around."""


class SweepIndex(msgspec.Struct, kw_only=True):
    blend: str | None = None
    tokenizer: str | None = None
    store: str | None = None
    target: int | None = None
    unit: str = "tokens"
    variants: list[Entry] = []
    """Those of the last command, in the order of the lines in arguments/."""
    earlier: list[Entry] = []
    """Those that only earlier commands asked for."""

    @property
    def entries(self) -> dict[str, Entry]:
        return {entry.name: entry for entry in (*self.variants, *self.earlier)}

    def encode(self) -> bytes:
        return json.dumps(msgspec.to_builtins(self), indent=1).encode() + b"\n"


def read_index(folder: Folder) -> SweepIndex:
    """Give an empty index if the file is missing, damaged or another program's."""
    try:
        return msgspec.convert(json.loads(folder.read_if_there(SWEEP_INDEX) or b"{}"), SweepIndex)
    except (ValueError, msgspec.ValidationError):
        return SweepIndex()
