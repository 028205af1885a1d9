"""A disposable record of what reading each file revealed, valid for as long as the file's stamp holds.

It is a log of small files, so that ranks and concurrent runs can add to it without a lock.
"""

import contextlib
import time
from collections.abc import Iterator

import msgspec

from tokenblend.fs.folder import TEMPORARY_SUFFIX, Folder
from tokenblend.fs.overlap import ahead, at_once
from tokenblend.fs.owners import unique_name
from tokenblend.hashing import checksum
from tokenblend.selection.jobs import ChunkMemo
from tokenblend.sources.files import InputFile
from tokenblend.sources.segments import Layout, Strand, strands_of

_SAVE_EVERY_SECONDS = 10
_COMPACT_ABOVE = 8
_READS_AT_ONCE = 16


class FileMemo(msgspec.Struct, array_like=True):
    stamp: str
    layout: Layout | None = None
    chunks: dict[int, dict[int, ChunkMemo]] = {}
    """By slot, then by segment."""
    counts: dict[int, int] = {}


def _absorb(known: dict[str, FileMemo], origin: str, news: FileMemo) -> None:
    memo = known.get(origin)
    if memo is None or memo.stamp != news.stamp:
        memo = known[origin] = FileMemo(news.stamp)
    memo.layout = news.layout or memo.layout
    memo.counts |= news.counts
    for slot, memos in news.chunks.items():
        memo.chunks.setdefault(slot, {}).update(memos)


class SourceMemo:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._known: dict[str, FileMemo] = {}
        self._unsaved: dict[str, FileMemo] = {}
        self._saved_at = time.monotonic()
        self._loaded = [file.name for file in folder.files() if not file.name.endswith(TEMPORARY_SUFFIX)]
        with ahead(folder.read_if_there, self._loaded, at_once(folder.url, most=_READS_AT_ONCE)) as contents:
            for name, raw in zip(self._loaded, contents, strict=True):
                if raw and name.endswith(checksum(raw)):
                    for origin, news in msgspec.msgpack.decode(raw, type=dict[str, FileMemo]).items():
                        _absorb(self._known, origin, news)

    def of(self, file: InputFile) -> FileMemo:
        memo = self._known.get(file.origin)
        return memo if memo and memo.stamp == file.full_stamp else FileMemo(file.full_stamp)

    def read_bytes(self, file: InputFile) -> int:
        """Count the bytes of the file that need not be read again."""
        memo = self.of(file)
        strands = strands_of(file, memo.layout) if memo.layout else [Strand(0, segments=None)]
        counts = {one.slot: memo.counts.get(one.slot, one.segments) for one in strands}
        if all(count is not None and len(memo.chunks.get(slot, {})) >= count for slot, count in counts.items()):
            return file.size_bytes
        return min(
            file.size_bytes,
            sum(chunk_memo.input_bytes for memos in memo.chunks.values() for chunk_memo in memos.values()),
        )

    def has_outdated(self, file: InputFile) -> bool:
        return file.origin in self._known and self._known[file.origin].stamp != file.full_stamp

    def add(self, file: InputFile, news: FileMemo) -> None:
        for memos in (self._known, self._unsaved):
            _absorb(memos, file.origin, news)

    def save_if_due(self) -> None:
        if time.monotonic() - self._saved_at > _SAVE_EVERY_SECONDS:
            self.save()

    @contextlib.contextmanager
    def saved_afterwards(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            with contextlib.suppress(Exception):  # the first error is the one to report
                self.save()
            raise
        self.save()

    def save(self) -> None:
        self._saved_at = time.monotonic()
        if not self._unsaved:
            return
        compacting = len(self._loaded) > _COMPACT_ABOVE
        raw = msgspec.msgpack.encode(self._known if compacting else self._unsaved)
        self._folder.write(f"{time.time_ns()}-{unique_name()}-{checksum(raw)}", raw, durable=False)
        self._unsaved = {}
        if compacting:
            self._folder.delete(*self._loaded)
            self._loaded = []
