"""A listing's read ranges. A file is opened to learn them only when it is asked for, and only once for a store."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
from numpy.typing import NDArray

from tokenblend.fs.folder import Folder
from tokenblend.limits import LIMITS
from tokenblend.selection.file_memo import SourceMemo
from tokenblend.sources.files import InputFile
from tokenblend.sources.read_loop import layout_of
from tokenblend.sources.segments import Layout, ReadRange, read_ranges_of
from tokenblend.store.options import Reading

_SMALL_FILE = (ReadRange(0, segments=None),)
_PROBES_AT_ONCE = 8


def is_small(file: InputFile) -> bool:
    return file.size_bytes <= LIMITS.small_file_bytes


class SortedFiles:
    """The numbers of a listing's files, sorted by a value for each. Equal ones stay in input order."""

    def __init__(self, values: Iterable[float]) -> None:
        self._values = np.fromiter(values, np.float64)
        self._numbers = np.argsort(self._values, kind="stable")
        self._ranks: NDArray[np.intp] = np.argsort(self._numbers)

    def __iter__(self) -> Iterator[tuple[float, int]]:
        return zip(map(float, self._values[self._numbers]), map(int, self._numbers), strict=True)

    def upcoming(self, number: int) -> Iterator[int]:
        """Yield the files that are worth opening together with this one."""
        rank = self._ranks[number]
        yield from self._numbers[rank + 1 : rank + _PROBES_AT_ONCE].tolist()


class Catalog:
    def __init__(
        self,
        files: Sequence[InputFile],
        reading: Reading,
        memo: SourceMemo,
        seed: int,
        footers: Folder,
        heads_only: bool = False,
    ) -> None:
        self.files, self.reading, self.memo, self.seed, self.footers = files, reading, memo, seed, footers
        self.heads_only = heads_only
        """`sampling: quick`: the rows are shuffled, so the start of a read range stands for all of it."""
        self.size_bytes = sum(file.size_bytes for file in files)
        self.passed_over: set[str] = set()
        """Files that count as having no read ranges, and so are never opened: those of other ranks."""
        self._probers = ThreadPoolExecutor(_PROBES_AT_ONCE)  # its threads end with the catalog

    def _needs_probe(self, file: InputFile) -> bool:
        """Tell whether the file must be opened to learn its read ranges. A small one has one, whatever it holds."""
        return not is_small(file) and file.url not in self.passed_over and not self.memo.has_layout(file)

    def _probe(self, file: InputFile) -> Layout:
        return layout_of(file, self.reading, self.footers)

    def read_ranges(self, number: int, upcoming: Iterable[int] = ()) -> Sequence[ReadRange]:
        """Give a file's read ranges. If that takes opening it, the `upcoming` files are opened at the same time."""
        file = self.files[number]
        if file.url in self.passed_over:
            return ()
        if self._needs_probe(file):
            self._probe_together(file, [self.files[other] for other in upcoming])
        layout = self.memo.layout(file)
        return read_ranges_of(file, layout) if layout else _SMALL_FILE

    def _probe_together(self, file: InputFile, others: list[InputFile]) -> None:
        own = self._probers.submit(self._probe, file)
        probes = [(other, self._probers.submit(self._probe, other)) for other in others if self._needs_probe(other)]
        wait([own, *(probe for _, probe in probes)])
        self.memo.add_layout(file, own.result())
        for other, probe in probes:
            if probe.exception() is None:  # its fault is raised if the order gets to it
                self.memo.add_layout(other, probe.result())

    def count(self, number: int, read_range: ReadRange) -> int | None:
        """Give a read range's number of chunks. That of a stream is None until it has been read to its end."""
        if read_range.segments is not None:
            return read_range.segments
        return self.memo.of_range(self.files[number], read_range.start).count

    def all_ranges(self) -> Iterator[tuple[int, ReadRange]]:
        """Yield every read range. Large files come first, so that no worker is left with one at the end."""
        by_size = SortedFiles(-file.size_bytes for file in self.files)
        for _, number in by_size:
            for read_range in self.read_ranges(number, by_size.upcoming(number)):
                yield number, read_range
