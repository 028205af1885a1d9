"""A listing's strands and their sample order, opening only the files that the order reaches."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from tokenblend.fs.folder import Folder
from tokenblend.selection.memo import FileMemo, SourceMemo
from tokenblend.selection.order import Place, first_touches, sample_order
from tokenblend.sources.files import InputFile
from tokenblend.sources.opening import open_input
from tokenblend.sources.readers.detect import probe
from tokenblend.sources.segments import Layout, Strand, strands_of
from tokenblend.store.options import Reading

_SMALL_FILE_BYTES = 256 << 10
_SMALL_FILE = (Strand(0, segments=None),)
PROBES_AT_ONCE = 8


def is_small(file: InputFile) -> bool:
    return file.size_bytes <= _SMALL_FILE_BYTES


class Catalog:
    def __init__(
        self, files: Sequence[InputFile], reading: Reading, memo: SourceMemo, seed: int, footers: Folder
    ) -> None:
        self.files, self.reading, self.memo, self.seed, self.footers = files, reading, memo, seed, footers
        self.passed_over: set[str] = set()
        """Files that count as having no strands, and so are never opened: those of other ranks."""

    def _needs_probe(self, file: InputFile) -> bool:
        """Tell whether the file must be opened to learn its strands. A small one is one strand, whatever it holds."""
        return not is_small(file) and file.url not in self.passed_over and self.memo.of(file).layout is None

    def _probe(self, file: InputFile) -> Layout:
        with open_input(file) as stream:
            return probe(file, stream, self.reading, self.footers)

    def strands(self, number: int, upcoming: Sequence[int] = ()) -> Sequence[Strand]:
        """Give a file's strands. If that takes opening it, the `upcoming` files are opened at the same time."""
        file = self.files[number]
        if file.url in self.passed_over:
            return ()
        if self._needs_probe(file):
            batch = [file, *filter(self._needs_probe, (self.files[other] for other in upcoming))]
            with ThreadPoolExecutor(len(batch)) as pool:
                probes = [pool.submit(self._probe, one) for one in batch]
            for one, probed in zip(batch, probes, strict=True):
                # Another file's fault is raised if the order gets to it.
                with contextlib.suppress(*([] if one is file else [Exception])):
                    self.memo.add(one, FileMemo(one.full_stamp, probed.result()))
        layout = self.memo.of(file).layout
        return strands_of(file, layout) if layout else _SMALL_FILE

    def count(self, number: int, strand: Strand) -> int | None:
        if strand.segments is not None:
            return strand.segments
        return self.memo.of(self.files[number]).counts.get(strand.slot)

    def all_strands(self) -> Iterator[tuple[int, Strand]]:
        """Yield every strand. Large files come first, so that no worker is left with one at the end."""
        numbers = sorted(range(len(self.files)), key=lambda number: -self.files[number].size_bytes)
        for position, number in enumerate(numbers):
            for strand in self.strands(number, numbers[position + 1 : position + PROBES_AT_ONCE]):
                yield number, strand

    def in_sample_order(
        self, remembered_counts: bool = True, until: float = math.inf
    ) -> Iterator[tuple[Place, Strand]]:
        touches = first_touches(self.seed, self.files)
        numbers = [number for _, number in touches]
        turn = {number: position for position, number in enumerate(numbers)}

        def strands(number: int) -> Sequence[Strand]:
            return self.strands(number, numbers[turn[number] + 1 : turn[number] + PROBES_AT_ONCE])

        count_of = self.count if remembered_counts else lambda _, strand: strand.segments
        return sample_order(self.seed, self.files, touches, strands, count_of, until)
