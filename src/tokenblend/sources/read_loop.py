"""The one way from an input file to its records, for a run and for everything that only looks at some of them."""

import contextlib
import dataclasses
import os
from collections.abc import Generator, Iterator
from urllib.parse import unquote

from tokenblend.errors import DataError, TransientError
from tokenblend.executors.dask_copies import is_left_to_driver
from tokenblend.fs.filesystems import info_of, is_local
from tokenblend.fs.folder import Folder
from tokenblend.fs.local import local_stamp
from tokenblend.fs.stopping import raise_if_stopping
from tokenblend.functions.calling import FunctionError
from tokenblend.sources.files import InputFile, remote_stamp
from tokenblend.sources.mapping import mapped_segment
from tokenblend.sources.opening import open_input
from tokenblend.sources.readers.detect import probe, reader_for
from tokenblend.sources.segments import Layout, OpenFile, ReadRange, Segment, read_ranges_of
from tokenblend.store.options import Reading

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


class _ReaderError(DataError):
    """It says itself what it is about, which may be another shard or a Hub dataset."""


def layout_of(file: InputFile, reading: Reading, footers: Folder | None = None) -> Layout:
    """Find out how a file is stored, and where it can be cut, without reading its records."""
    with open_input(file) as stream:
        return probe(file, stream, reading, footers)


@contextlib.contextmanager
def open_file(
    file: InputFile,
    reading: Reading,
    filter_fields: tuple[str, ...] | None = (),
    layout: Layout | None = None,
    footers: Folder | None = None,
) -> Iterator[OpenFile]:
    """Open a file for `segments_of`, and find its layout unless that is given.

    A DataError of the block gets the file's name. The block fails if the file is no longer as it was listed.
    """
    if reading.map:  # the readers deliver whole records then, and `where` reads what the function makes of them
        filter_fields = ()
    try:
        with open_input(file) as stream:
            opened = OpenFile(file, stream, layout or probe(file, stream, reading), reading, filter_fields, footers)
            with naming_file(file):
                yield opened
    except (DataError, TransientError, OSError):
        _check_unchanged(file)  # a file that is being rewritten looks damaged
        raise
    _check_unchanged(file)


def segments_of(opened: OpenFile, read_range: ReadRange | None = None) -> Generator[Segment, None, None]:
    """Yield the segments of one read range, or of the whole file. It reads only as far as it is asked."""
    reader, from_folders = reader_for(opened.layout), _partition_fields(opened.file)
    try:
        for wanted in [read_range] if read_range else read_ranges_of(opened.file, opened.layout):
            for segment in reader.segments(opened, wanted):
                raise_if_stopping()  # reading a compressed file through can take minutes
                segment = dataclasses.replace(
                    segment, content_fields=opened.reading.fields, partition_fields=from_folders
                )
                yield mapped_segment(segment, opened, wanted) if opened.reading.map else segment
    except DataError as error:
        raise _ReaderError(str(error)) from error


@contextlib.contextmanager
def read_segments(
    file: InputFile, reading: Reading, filter_fields: tuple[str, ...] | None = ()
) -> Iterator[Iterator[Segment]]:
    """Give a file's segments from its start. They can be loaded until the block ends."""
    with open_file(file, reading, filter_fields) as opened, contextlib.closing(segments_of(opened)) as segments:
        yield segments


@contextlib.contextmanager
def naming_file(file: InputFile) -> Iterator[None]:
    """Put the file's name before an error that is about its records."""
    try:
        yield
    except FunctionError:  # the code is at fault, whatever the file
        raise
    except DataError as error:
        is_named = isinstance(error, _ReaderError) or file.shown in str(error)
        raise DataError(str(error) if is_named else f"{file.shown} {error}") from None


def _check_unchanged(file: InputFile) -> None:
    for listed in (file, *file.companions):
        if _has_changed(listed):
            raise TransientError(f"{listed.shown} changed while it was being read. Run again once it is complete.")


def _has_changed(file: InputFile) -> bool:
    if file.on_hub or file.options.get("streamed"):  # pinned to a commit
        return False
    try:
        if is_local(file.url):
            return not is_left_to_driver(file.url) and local_stamp(os.stat(file.url)) != file.stamp
        return remote_stamp(info_of(file.url, file.options)) not in (None, file.stamp)
    except FileNotFoundError:
        return True


def _partition_fields(file: InputFile) -> dict[str, str | None]:
    """Give the columns that a partitioned table keeps in the names of its folders, as in lang=en/part-0.parquet."""
    path = file.url.partition("?")[0] if file.url.startswith("http") else file.url
    pairs = (folder.split("=", 1) for folder in path.split("/")[:-1] if "=" in folder)
    return {unquote(name): None if value == _NULL_PARTITION else unquote(value) for name, value in pairs}
