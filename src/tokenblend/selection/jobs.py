"""What the driver asks of a worker that fetches chunks, and what it gets back."""

from collections.abc import Sequence

import msgspec

from tokenblend.fs.folder import Folder
from tokenblend.selection.filters.contaminated import Hit
from tokenblend.selection.filters.expression import Gaps
from tokenblend.selection.filters.filter import Filter
from tokenblend.sources.files import InputFile
from tokenblend.sources.segments import Layout, OddRows, ReadRange
from tokenblend.store.chunks import Tally
from tokenblend.store.options import Reading, Recipe


class ChunkMemo(msgspec.Struct, frozen=True, array_like=True):
    """What reading a segment revealed. With it, an unchanged file is not read again."""

    key: str
    """Empty when no record starts in the segment."""
    input_bytes: int
    first_line: int | None
    odd_rows: OddRows | None = None
    input_checksum: str = ""


class Request(msgspec.Struct):
    """Some segments of one read range."""

    number: int
    file: InputFile
    layout: Layout | None
    read_range: ReadRange
    segments: Sequence[int]
    """In rising order. They may reach past the read range's end."""
    memos: dict[int, ChunkMemo]
    count: int | None

    def __post_init__(self) -> None:
        # The worker needs no other read range, and a large file has tens of thousands to pickle.
        self.layout = self.layout and msgspec.structs.replace(self.layout, read_ranges=())


class Job(msgspec.Struct, kw_only=True):
    requests: list[Request]
    reading: Reading
    reading_key: str
    recipe: Recipe
    chunks: Folder
    footers: Folder
    filter_cache: Folder
    own_filters: Sequence[Filter]
    """The source's, which hold for all its jobs."""
    filters: Sequence[Filter] = ()
    """Those of one pass over the source. They come after its own, and need only a chunk's index."""
    force: bool
    """Whether to make chunks anew though they are stored. Only a request's memos are then believed."""


class ChunkSummary(msgspec.Struct, array_like=True):
    """All that the driver learns of a chunk. A segment in which `where` matched nothing has only a tally."""

    tally: Tally
    content: int = 0
    masked: bool = False
    """Whether it has a loss mask."""
    documents: int = 0
    tokens: int = 0
    left_out: bytes | None = None
    """A bit for each document, set if one of the job's filters drops it; None if they drop none."""
    left_out_documents: dict[str, int] = {}
    """By reason."""
    left_out_tokens: int = 0
    hits: Sequence[Hit] = ()
    is_new: bool = False
    gaps: Gaps | None = None
    """What its records lack of the fields that `where` reads."""
    unreadable: int = 0
    """The bad records of which `where` cannot tell whether they match."""
    truncated: bytes | None = None
    """A bit for each document, if any was cut."""

    @property
    def free_documents(self) -> int:
        """Count those that are free to be taken, since none of the job's filters drops them."""
        if not self.left_out_documents:  # the driver asks several times for every chunk
            return self.documents
        return self.documents - sum(self.left_out_documents.values())

    @property
    def free_tokens(self) -> int:
        return self.tokens - self.left_out_tokens


Found = tuple[ChunkMemo, ChunkSummary | None]


class RequestResult(msgspec.Struct):
    found: dict[int, Found]
    count: int | None
