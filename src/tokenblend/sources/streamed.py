"""Splits whose layout only `datasets` can read, such as archives. They stream from their start, in one worker."""

from collections.abc import Iterator

from tokenblend.sources.layout import OpenFile, Segment, Strand, loaded, whole_file
from tokenblend.sources.splits import quiet_datasets
from tokenblend.sources.streams import gather
from tokenblend.sources.tables import row_line


def strands(opened: OpenFile) -> tuple[Strand, ...]:
    return whole_file(opened)


def segments(opened: OpenFile, strand: Strand) -> Iterator[Segment]:
    arguments = {key: value for key, value in opened.file.options.items() if key != "streamed"}
    rows = quiet_datasets().load_dataset(**arguments, streaming=True).decode(False)
    wanted = {
        name for field in (*opened.reading.fields, opened.reading.tools_field) for name in (field, field.split(".")[0])
    }
    # A row with none of the wanted fields keeps its names, for the message that lists them.
    kept = ({name: row[name] for name in row if name in wanted} or dict.fromkeys(row) for row in rows)
    lines = 0
    for block in gather(map(row_line, kept)):
        yield loaded(block, len(block), lines)
        lines += block.count(b"\n")
