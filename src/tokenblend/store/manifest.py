"""Defines and opens manifest.json: what a published version holds, and where it came from."""

import msgspec

from tokenblend.errors import DataError, redact
from tokenblend.fs.checksums import FileSum
from tokenblend.fs.folder import Folder
from tokenblend.store.exports import ExportCounts, Shard
from tokenblend.store.layout import CURRENT, MANIFEST
from tokenblend.store.records import Counts, Duplicates, Part, read_record


class TokenizerRecord(msgspec.Struct):
    name: str
    commit: str | None
    key: str
    vocabulary_size: int
    engine: str | None = None


class InputRecord(msgspec.Struct):
    location: list[str]
    commit: str | None
    files: int
    size_bytes: int


class SourceRecord(msgspec.Struct):
    name: str
    weight: float
    cap: int | None
    drawn_tokens: int
    counts: Counts
    exhausted: bool
    from_heads: bool
    masked: bool
    dtype: str
    input: InputRecord
    options_key: str
    valid_key: str | None
    validation_rule: dict[str, object] | None
    tokenized: str
    merged: str
    """These two are entries of the store."""
    train: list[Part]
    valid: list[Part]
    origins: str | None = None
    """The entry that says where each document came from."""
    benchmark_hits: dict[str, int] = {}

    @property
    def epochs(self) -> float:
        return self.drawn_tokens / self.counts.tokens

    @property
    def trainable_tokens(self) -> int:
        return sum(part.trainable_tokens for part in self.train)


class ExportRecord(msgspec.Struct):
    entry: str
    shards: list[Shard]
    counts: dict[str, int]
    packing_efficiency: float | None
    sources: dict[str, dict[str, ExportCounts]] = {}
    """By split, then by source. Empty in a manifest that the first release wrote."""


class Manifest(msgspec.Struct):
    version: str
    name: str
    tokens: int
    target_tokens: int | None
    seed: int
    store: str
    tokenizer: TokenizerRecord
    sources: list[SourceRecord]
    exports: dict[str, ExportRecord]
    warnings: list[str]
    files: dict[str, FileSum]
    """Everything in the version's folder but this file."""
    sampling: str = "quick"
    duplicates: list[Duplicates] = []

    def prefix(self, source: SourceRecord, part: Part) -> str:
        return f"{self.store}/{source.merged}/{part.name}"

    def weighted_prefixes(self, split: str) -> list[tuple[float, str]]:
        """List each part's weight and prefix. A source's weight is spread over its parts by their tokens."""
        weighted = []
        for source in self.sources:
            parts = source.train if split == "train" else source.valid
            tokens = sum(part.tokens for part in parts)
            weighted += [(source.weight * part.tokens / tokens, self.prefix(source, part)) for part in parts]
        return weighted


def read_current(output: Folder) -> tuple[Folder, Manifest] | None:
    version = output.pointer(CURRENT)
    manifest = read_record(output / version, MANIFEST, Manifest) if version else None
    return (output / version, manifest) if version and manifest else None


def open_blend(url: str) -> tuple[Folder, Manifest]:
    """Open the current version of an output folder, or a version's own folder."""
    folder = Folder(url)
    version = folder.pointer(CURRENT)
    folder = folder / version if version else folder
    if manifest := read_record(folder, MANIFEST, Manifest):
        return folder, manifest
    raise DataError(
        f"{redact(url)} holds no blend, or its manifest.json is missing or damaged. Give a blend's `output_dir`."
    )
