"""Reads splits that only `datasets` understands, such as archives. They stream from their start, in one worker."""

from collections.abc import Iterator
from typing import Any

from tokenblend.sources.datasets_library import loading_arguments, quiet_datasets
from tokenblend.sources.hub_errors import naming_faults
from tokenblend.sources.readers.fields import without_idle_fields
from tokenblend.sources.readers.streams import gather, with_filter_lines
from tokenblend.sources.readers.tables import row_line
from tokenblend.sources.segments import OpenFile, Segment, Strand, loaded, whole_file


def strands(opened: OpenFile) -> tuple[Strand, ...]:
    return whole_file(opened)


def segments(opened: OpenFile, strand: Strand) -> Iterator[Segment]:
    reading = opened.reading
    wanted = {name for field in (*reading.delivered, *reading.beside) for name in (field, field.split(".")[0])}
    filter_lines: list[bytes] = []

    def line_of(row: dict[str, Any]) -> bytes:
        filter_lines.append(row_line({name: row[name] for name in opened.filtered_among(row)}))
        kept = without_idle_fields({name: row[name] for name in row if name in wanted}, reading, reading.beside)
        # A row with none of the wanted fields keeps its names, for the message that lists them.
        return row_line(kept or dict.fromkeys(row))

    def blocks() -> Iterator[Segment]:
        lines = 0
        for block in gather(map(line_of, _rows(opened.file.options))):
            yield loaded(block, len(block), lines)
            lines += block.count(b"\n")

    return with_filter_lines(blocks(), filter_lines)


def _rows(options: dict[str, Any]) -> Iterator[dict[str, Any]]:
    dataset = options["dataset"]
    with (
        naming_faults(dataset, f"`datasets` cannot read {dataset}", "Unpack its data files, and use `path`."),
        loading_arguments(dataset, options["commit"]) as arguments,
    ):
        load = quiet_datasets().load_dataset
        rows = load(name=options["config"], split=options["split"], streaming=True, **arguments)
        yield from rows.decode(False) if rows.features else rows  # pictures and sound stay undecoded
