"""Numbers the input rows that a run skipped, so that `trace` on a copy needs no input."""

import logging
from collections import defaultdict

from tokenblend.errors import TokenblendError, explain
from tokenblend.fs.folder import Folder
from tokenblend.limits import LIMITS
from tokenblend.selection.origins import FIRST_LINES, count_first_lines, read_first_lines
from tokenblend.store.manifest import Manifest
from tokenblend.store.origins import ChunkOrigin, OriginBlock, OriginFile, Origins, read_block
from tokenblend.store.records import encode_record
from tokenblend.tools.stored_files import all_origins
from tokenblend.wording import counted, short_bytes

_INPUT_BYTES_PER_COPIED_BYTE = 10
"""To count rows, `copy` reads the larger of these two amounts without being asked."""


def count_rows(manifest: Manifest, target: Folder, copied_bytes: int | None, warnings: list[str]) -> dict[str, bytes]:
    """Count the rows that the run skipped, while the input is at hand. With `copied_bytes`, only if that is cheap."""
    entries = [origins for origins in all_origins(manifest) if origins.options_keys]
    found = {origins.name: read_first_lines(target / origins.name) for origins in entries}  # by an earlier try
    waiting = [
        (origins, file, chunks)
        for origins in entries
        for file, chunks in _uncounted(manifest, origins).items()
        if file.url not in found[origins.name].lines
    ]
    input_bytes = sum(max(chunk.start_bytes for chunk in chunks) for _, _, chunks in waiting)
    effect = "`trace` on the copy will name some rows by their distance from a byte of the file"
    if copied_bytes is not None and input_bytes > max(
        LIMITS.counted_input_bytes, _INPUT_BYTES_PER_COPIED_BYTE * copied_bytes
    ):
        warnings.append(f"{effect}. To number all rows, add --count-rows, which reads {short_bytes(input_bytes)}.")
        waiting = []
    elif input_bytes > 1 << 30:
        logging.getLogger(__name__).info("Reading %s of input to number its rows.", short_bytes(input_bytes))
    failures = {}
    for origins, file, chunks in waiting:
        try:
            found[origins.name].lines[file.url] = dict(count_first_lines(file, chunks, origins.options_keys))
        except (OSError, TokenblendError) as error:
            failures[file.url] = str(explain(error)).rstrip(".")
    if failures:
        url, reason = next(iter(failures.items()))
        warnings.append(f"{effect}: the rows of {counted(len(failures), 'file')} cannot be counted. {url}: {reason}.")
    return {f"{name}/{FIRST_LINES}": encode_record(record) for name, record in found.items() if record.lines}


def _uncounted(manifest: Manifest, origins: Origins) -> dict[OriginFile, list[ChunkOrigin]]:
    files = defaultdict(list)
    for record in (block for blocks in origins.blocks.values() for block in blocks):
        for chunk in read_block(Folder(manifest.store), origins, record, OriginBlock).chunks:
            if chunk.first_line is None:
                files[chunk.file].append(chunk)
    return files
