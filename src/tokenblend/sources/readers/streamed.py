"""Reads splits that only `datasets` understands, such as archives. They stream from their start, in one worker."""

import itertools
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from tokenblend.sources.hub_client import loading_arguments, naming_faults, quiet_datasets
from tokenblend.sources.readers.fields import without_idle_fields
from tokenblend.sources.readers.streams import gather, with_filter_lines
from tokenblend.sources.readers.tables import row_line, with_floats_as_printed
from tokenblend.sources.segments import OpenFile, ReadRange, Segment, loaded, whole_file


def read_ranges(opened: OpenFile) -> tuple[ReadRange, ...]:
    return whole_file(opened)


def segments(opened: OpenFile, read_range: ReadRange) -> Iterator[Segment]:
    reading = opened.reading
    wanted = {name for field in (*reading.delivered, *reading.beside) for name in (field, field.split(".")[0])}
    filter_lines: list[bytes] = []

    def line_of(row: dict[str, Any], schema: pa.Schema | None) -> bytes:
        filtered = {name: row[name] for name in opened.filtered_among(row)}
        if schema and (floats := [schema.field(name) for name in filtered if "float" in str(schema.field(name).type)]):
            filtered |= with_floats_as_printed(pa.Table.from_pylist([filtered], pa.schema(floats))).to_pylist()[0]
        filter_lines.append(row_line(filtered))
        if reading.map:
            return row_line({name: row[name] for name in row if name in wanted or not _holds_bytes(row[name])})
        kept = without_idle_fields({name: row[name] for name in row if name in wanted}, reading, reading.beside)
        # A row with none of the wanted fields keeps its names, for the message that lists them.
        return row_line(kept or dict.fromkeys(row))

    def blocks() -> Iterator[Segment]:
        lines = 0
        for block in gather(itertools.starmap(line_of, _rows(opened.file.options))):
            yield loaded(block, len(block), lines)
            lines += block.count(b"\n")

    return with_filter_lines(blocks(), filter_lines)


def _holds_bytes(value: Any) -> bool:
    """Tell a picture or a sound, which `datasets` gives as an object with its bytes and its path."""
    return isinstance(value.get("bytes") if isinstance(value, dict) else value, bytes)


def _rows(options: dict[str, Any]) -> Iterator[tuple[dict[str, Any], pa.Schema | None]]:
    dataset = options["dataset"]
    with (
        naming_faults(dataset, f"`datasets` cannot read {dataset}", "Unpack its data files, and use `path`."),
        loading_arguments(dataset, options["commit"]) as arguments,
    ):
        load = quiet_datasets().load_dataset
        rows = load(name=options["config"], split=options["split"], streaming=True, **arguments)
        schema = rows.features.arrow_schema if rows.features else None
        for row in rows.decode(False) if schema else rows:  # pictures and sound stay undecoded
            yield row, schema
