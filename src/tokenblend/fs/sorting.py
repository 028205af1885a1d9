"""Sorts rows of an array that are too many to hold. They lie in an unnamed file, so a killed run leaves nothing."""

import itertools
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenblend.arrays import Table
from tokenblend.limits import LIMITS

_MARKS_A_RUN = 2048


class _Run(NamedTuple):
    """Sorted rows in the file."""

    first: int
    length: int
    marks: NDArray[Any]
    """The key of every `step`-th row."""


class DiskSort:
    """Rows that are added in any order, and read by one field. One thread at a time may use it."""

    def __init__(self, dtype: np.dtype, key: str, blocks: Iterable[Table] = ()) -> None:
        self._dtype, self._key, self._run_rows = dtype, key, LIMITS.sorted_at_once_rows
        self._step = max(self._run_rows // _MARKS_A_RUN, 1)
        self._file = tempfile.TemporaryFile(prefix="tokenblend-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._runs: list[_Run] = []
        self._unwritten: list[Table] = []
        self._unwritten_rows = 0
        for rows in blocks:
            self.add(rows)

    def add(self, rows: Table) -> None:
        self._unwritten.append(rows)
        self._unwritten_rows += len(rows)
        if self._unwritten_rows >= self._run_rows:
            self._write_run()

    def _sorted(self, parts: Iterable[Table]) -> Table:
        rows = np.concatenate([np.empty(0, self._dtype), *parts])
        return rows.take(np.argsort(rows[self._key], kind="stable"))

    def _write_run(self) -> None:
        if self._unwritten_rows:
            rows, first = self._sorted(self._unwritten), self._file.seek(0, os.SEEK_END) // self._dtype.itemsize
            self._file.write(rows.view(np.uint8).data)
            self._runs.append(_Run(first, len(rows), rows[self._key][:: self._step].copy()))
        self._unwritten, self._unwritten_rows = [], 0

    def around(self, low: Any, high: Any) -> Iterator[Table]:
        """Yield the rows with keys from `low` to `high`, and a few beside them, in no order. None is no limit."""
        self._write_run()
        for first, length, marks in self._runs:
            start = 0 if low is None else max(int(marks.searchsorted(low)) - 1, 0) * self._step
            stop = length if high is None else min(int(marks.searchsorted(high, "right")) * self._step, length)
            self._file.seek((first + start) * self._dtype.itemsize)
            yield np.frombuffer(self._file.read((stop - start) * self._dtype.itemsize), self._dtype)

    def __iter__(self) -> Iterator[Table]:
        """Yield all rows in the order of their keys, in blocks. Rows with the same key are in the same block."""
        self._write_run()
        if not self._runs:
            return
        marks, every = np.sort(np.concatenate([run.marks for run in self._runs])), self._run_rows // self._step
        for low, high in itertools.pairwise([None, *np.unique(marks[every::every]), None]):
            rows = self._sorted(self.around(low, high))
            start = 0 if low is None else rows[self._key].searchsorted(low)
            stop = len(rows) if high is None else rows[self._key].searchsorted(high)
            if start < stop:
                yield rows[start:stop]
