"""Lists what a version needs from its store, by names within the store."""

import logging
from collections import defaultdict

from tokenblend.errors import TokenblendError, explain, redact
from tokenblend.fs.checksums import DamagedFile, FileSum, sum_of_bytes
from tokenblend.fs.folder import Folder
from tokenblend.selection.first_lines import FIRST_LINES, count_first_lines, read_first_lines
from tokenblend.store.layout import MANIFEST, Store
from tokenblend.store.manifest import Manifest
from tokenblend.store.origins import ChunkOrigin, OriginBlock, OriginFile, Origins, read_block
from tokenblend.store.records import Tokenized, encode_record, read_record
from tokenblend.store.tokenizers import BACKEND, stored_tokenizers
from tokenblend.wording import counted, short_bytes, some_of

_LEAST_INPUT_BYTES = 4 << 30
_INPUT_BYTES_PER_COPIED_BYTE = 10
"""To count rows, `copy` reads the larger of these two amounts without being asked."""


def token_files(manifest: Manifest) -> dict[str, FileSum]:
    return {
        f"{source.merged}/{name}": file
        for source in manifest.sources
        for part in source.train + source.valid
        for name, file in part.files.items()
    }


def open_origins(store: Folder, name: str) -> Origins:
    if (origins := read_record(store / name, MANIFEST, Origins)) is None:
        raise DamagedFile(f"{redact(store.path(name))}/{MANIFEST} is missing or damaged.")
    return origins


def origin_files(origins: Origins) -> dict[str, FileSum]:
    blocks = [origins.id_sample, *(block for blocks in origins.blocks.values() for block in blocks)]
    return {f"{origins.name}/{block.name}": FileSum([(block.size_bytes, block.checksum)]) for block in blocks}


def _origins(manifest: Manifest) -> list[Origins]:
    names = dict.fromkeys(source.origins for source in manifest.sources if source.origins)
    return [open_origins(Folder(manifest.store), name) for name in names]


def tracing_files(manifest: Manifest, warnings: list[str]) -> dict[str, FileSum]:
    """List the origins, and the records from which `trace` arranges an export again."""
    store, files = Folder(manifest.store), dict[str, FileSum]()
    if untraced := [source.name for source in manifest.sources if not source.origins]:
        warnings.append(
            f"`trace` will not work on {some_of(untraced)}: the release that made this version recorded no origins. "
            "Run the blend again, and copy the new version."
        )
    records = []
    for origins in _origins(manifest):
        records.append(f"{origins.name}/{MANIFEST}")
        files |= origin_files(origins)
    if manifest.exports:
        tokenizers = stored_tokenizers(Store(store), manifest.tokenizer.key)
        entries = [one.tokenized for one in manifest.sources if read_record(store / one.tokenized, MANIFEST, Tokenized)]
        if not tokenizers or len(entries) < len(manifest.sources):
            warnings.append("`trace --export` may not work: the store lacks records of how the exports were made.")
        records += [f"{entry}/{MANIFEST}" for entry in entries]
        for key, tokenizer in tokenizers.items():
            records.append(f"tokenizers/{key}/{MANIFEST}")
            if BACKEND in tokenizer.checksums:
                files[f"tokenizers/{key}/{BACKEND}"] = FileSum(
                    [(tokenizer.files[BACKEND], tokenizer.checksums[BACKEND])]
                )
            elif BACKEND in tokenizer.files:
                records.append(f"tokenizers/{key}/{BACKEND}")
    return files | {name: sum_of_bytes(store.read(name)) for name in records}  # each was checked as it was read


def count_rows(manifest: Manifest, target: Folder, copied_bytes: int | None, warnings: list[str]) -> dict[str, bytes]:
    """Count the rows that the run skipped, while the input is at hand. With `copied_bytes`, only if that is cheap."""
    entries = [origins for origins in _origins(manifest) if origins.options_keys]
    found = {origins.name: read_first_lines(target / origins.name) for origins in entries}  # by an earlier try
    waiting = [
        (origins, file, chunks)
        for origins in entries
        for file, chunks in _uncounted(manifest, origins).items()
        if file.url not in found[origins.name].lines
    ]
    input_bytes = sum(max(one.start_bytes for one in chunks) for _, _, chunks in waiting)
    effect = "`trace` on the copy will name some rows by their distance from a byte of the file"
    if copied_bytes is not None and input_bytes > max(_LEAST_INPUT_BYTES, _INPUT_BYTES_PER_COPIED_BYTE * copied_bytes):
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
    return {f"{name}/{FIRST_LINES}": encode_record(one) for name, one in found.items() if one.lines}


def _uncounted(manifest: Manifest, origins: Origins) -> dict[OriginFile, list[ChunkOrigin]]:
    files = defaultdict(list)
    for record in (block for blocks in origins.blocks.values() for block in blocks):
        for chunk in read_block(Folder(manifest.store), origins, record, OriginBlock).chunks:
            if chunk.first_line is None:
                files[chunk.file].append(chunk)
    return files
