"""The records that the store holds, and how they are read and written."""

import contextlib
import functools
import logging
import re
from typing import ClassVar, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenblend.errors import TokenblendError, redact
from tokenblend.fs.checksums import FileSum
from tokenblend.fs.folder import Folder
from tokenblend.hashing import checksum
from tokenblend.store.columns import in_table_order

FORMAT_VERSION = 1
T = TypeVar("T")
SEAL = "record_checksum"
# Half of the name is enough, so that damage to it does not pass for a record without a seal.
_SEALED = re.compile(rb'\{"(record_.{8}|.{7}checksum)":')


class _Versioned(msgspec.Struct):
    format_version: int


def encode_record(record: object) -> bytes:
    return sealed(msgspec.json.encode({"format_version": FORMAT_VERSION, **msgspec.to_builtins(record)}))


def write_record(folder: Folder, name: str, record: object) -> None:
    folder.write(name, encode_record(record))


def read_record(folder: Folder, name: str, kind: type[T]) -> T | None:
    """Read a record. None means that it is absent or damaged: either way its work has to be done again."""
    if (raw := folder.read_if_there(name)) is None:
        return None
    with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
        if (found := msgspec.json.decode(raw, type=_Versioned).format_version) > FORMAT_VERSION:
            raise TokenblendError(
                f"{folder.path(name)} has format version {found}, and this tokenblend reads up to {FORMAT_VERSION}. "
                "Upgrade tokenblend. If no later release wrote the file, it is damaged: delete it, and run again."
            )
        if seal_holds(raw):
            return msgspec.json.decode(raw, type=kind)
    log_damage(folder.path(name), raw)
    return None


class Counts(msgspec.Struct):
    tokens: int
    documents: int
    valid_tokens: int
    records: int
    held_out: int
    not_sampled: int
    dropped: dict[str, int]
    repaired: int
    truncated: int
    unread_bytes: int


class BadLine(msgspec.Struct, omit_defaults=True):
    file: str
    line: int
    reason: str
    after_byte: int | None = None
    """Set when the lines before were not read: `line` then counts from the first line that starts here or later."""

    def place(self, file: str, unit: str = "line") -> str:
        return f"{file}, {unit} {self.line}" + ("" if self.after_byte is None else f" after byte {self.after_byte:,}")


class SourceFinding(msgspec.Struct):
    """A source's records of one kind that the run should warn of."""

    kind: str
    count: int
    first: BadLine
    """Where the first is. Its `reason` holds the finding's detail."""


class BenchmarkHit(msgspec.Struct):
    """A document that holds an item of a benchmark."""

    benchmark: str
    item: str
    """Its file and row."""
    item_text: str
    """Its start."""
    file: str
    row: int
    after_byte: int | None
    """As for a bad line."""
    id: str
    dropped: bool


class Duplicates(msgspec.Struct):
    """How many training documents of a source have the text of another, of that source or of an earlier one."""

    source: str
    same_as: str
    documents: int
    estimated: bool


class ScoredDocument(msgspec.Struct):
    part: str
    """Of the distribution, such as its lowest end."""
    score: float
    is_kept: bool
    id: str
    text: str
    """Its start."""


class Distribution(msgspec.Struct):
    """A score, or what `keep_best` ranks by, over the first documents of a source that its filter is asked about."""

    PERCENTS: ClassVar = (0, 10, 25, 50, 75, 90, 100)
    name: str
    documents: int
    kept: int
    percentiles: list[float]
    kept_histogram: list[int]
    dropped_histogram: list[int]
    """These two have equal bins from the lowest value to the highest."""
    examples: list[ScoredDocument]


class SelectionRow(msgspec.Struct, frozen=True, array_like=True):
    """The chosen documents of one chunk."""

    key: str
    content: int
    documents: int
    tokens: int
    bits: bytes | None
    """A bit for each document of the chunk; None means all."""

    def chosen(self, documents: int) -> NDArray[np.bool_]:
        return np.ones(documents, bool) if self.bits is None else unpacked(self.bits, documents)


def unpacked(bits: bytes | None, count: int) -> NDArray[np.bool_]:
    return np.unpackbits(np.frombuffer(bits, np.uint8), count=count).view(bool) if bits else np.zeros(count, bool)


class NearPair(msgspec.Struct):
    """A document that `dedup: near` has dropped, and the one that it is near."""

    dropped: BadLine
    ends: list[list[int]]
    """The dropped document's `ends_of`."""
    kept_id: str
    similarity: float


def ends_of(ids: NDArray[np.integer], tokens: int = 40) -> list[list[int]]:
    """Give a document's first and last tokens, or all in one list if it is short."""
    return [ids.tolist()] if len(ids) <= 2 * tokens else [ids[:tokens].tolist(), ids[-tokens:].tolist()]


class Tokenized(msgspec.Struct):
    """The manifest of a tokenize step's output."""

    name: str
    chunks: str
    """The folder of its chunks, within the store."""
    selection_checksum: str
    tokens_key: str
    """A hash of the selected tokens alone."""
    valid_key: str | None
    dtype: str
    masked: bool
    has_chat: bool
    chunk_count: int
    counts: Counts
    exhausted: bool
    bad: list[BadLine]
    findings: list[SourceFinding] = []
    hits: list[BenchmarkHit] = []
    hit_counts: dict[str, int] = {}
    """By benchmark: the documents that hold an item of it. `hits` lists a bounded number."""
    repeated: tuple[int, int] | None = None
    """The tokens and documents that earlier stages have too, because the source ran out."""
    bad_bytes: int = 0
    """The size of the bad records that cannot be parsed, if they are so long that they may be holes."""
    near_pairs: list[NearPair] = []
    """The first few."""
    distributions: list[Distribution] = []
    score_filters_key: str | None = None
    """Stands for those in this entry's name, since a score's last digits vary between devices."""
    train_truncated: int | None = None
    """The training documents that were truncated, if `counts`, which is of all records read, has more."""
    repeated_truncated: int = 0

    @property
    def published_counts(self) -> Counts:
        truncated = self.counts.truncated if self.train_truncated is None else self.train_truncated
        return msgspec.structs.replace(self.counts, truncated=min(truncated, self.counts.documents))

    @property
    def new_tokens(self) -> int:
        return self.counts.tokens - (self.repeated or (0, 0))[0]

    @property
    def new_documents(self) -> int:
        return self.counts.documents - (self.repeated or (0, 0))[1]


class Part(msgspec.Struct):
    name: str
    tokens: int
    documents: int
    sequences: int
    trainable_tokens: int
    length_histogram: list[int]
    """Entry k counts the documents of 2^k to 2^(k + 1) - 1 tokens."""
    files: dict[str, FileSum]

    @property
    def columns(self) -> list[str]:
        return in_table_order(name.rpartition(".")[2] for name in self.files)


class Merged(msgspec.Struct):
    name: str
    train: list[Part]
    valid: list[Part]

    @property
    def files(self) -> dict[str, FileSum]:
        return {name: file for part in self.train + self.valid for name, file in part.files.items()}


class Registration(msgspec.Struct):
    """Tells `gc` that a version is in use, and what it needs."""

    output_dir: str
    version: str
    entries: list[str]
    stages: list[str] = []
    """The versions that are its stages."""
    is_stage: bool = False
    """A stage is kept for as long as a kept version names it."""


class EntryLink(msgspec.Struct):
    """A memo that leads to an entry of the store."""

    name: str
    origins: str | None = None
    """For a tokenized entry: the entry that says where its documents came from."""


def _seal_of(fields: bytes | memoryview) -> bytes:
    return f'{{"{SEAL}":"{checksum(fields)}",'.encode()


def sealed(compact_json: bytes) -> bytes:
    fields = memoryview(compact_json)[1:]
    return _seal_of(fields) + fields


def seal_holds(raw: bytes) -> bool:
    """Tell whether a record is as it was written. The first release's have no seal, and pass."""
    compact = msgspec.json.format(raw, indent=-1)
    return not _SEALED.match(compact) or compact.startswith(_seal_of(memoryview(compact)[len(_seal_of(b"")) :]))


def log_damage(path: str, raw: bytes) -> None:
    _log_once(path, checksum(raw))


@functools.lru_cache(maxsize=256)
def _log_once(path: str, _content: str) -> None:
    """A run looks a record up several times before it writes it again."""
    logging.getLogger("tokenblend").warning("%s is damaged, so it is not used.", redact(path))
