"""Makes a self-contained copy of a version, on any storage."""

import contextlib
import json
import logging
import os
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field

import msgspec

from tokenblend.errors import BlendFileError, DataError, TokenblendError, explain, redact
from tokenblend.fs.checksums import DamagedFile, FileSum, sum_of_bytes
from tokenblend.fs.folder import Folder
from tokenblend.fs.local import exists, is_folder
from tokenblend.fs.space import held_bytes, require_room
from tokenblend.fs.transfer import Transfer
from tokenblend.limits import LIMITS
from tokenblend.selection.origins import FIRST_LINES, count_first_lines, read_first_lines
from tokenblend.store.copies import DATA, MARKER, PATH_LISTS, CopyMarker, is_copy
from tokenblend.store.layout import MANIFEST, STAGES
from tokenblend.store.manifest import Manifest, encode_manifest, open_stages, open_version, repair_advice
from tokenblend.store.origins import ChunkOrigin, OriginBlock, OriginFile, Origins, read_block
from tokenblend.store.records import SEAL, encode_record, read_record, write_record
from tokenblend.tools.copy_predictions import PredictionsCopy
from tokenblend.tools.stored_files import all_origins, annotation_entries, token_files, tracing_files
from tokenblend.wording import counted, short_bytes, some_of

_AT_ONCE = 8
_QUOTING_SECTION = re.compile(rb"<section><h2>(Benchmark hits|Scores)</h2>.*?</section>", re.DOTALL)
_ITEM_TEXT = re.compile(rb'<br><span class="soft">[^<]*</span>')
_INPUT_BYTES_PER_COPIED_BYTE = 10
"""To count rows, `copy` reads the larger of these two amounts without being asked."""


@dataclass
class Copied:
    version: str
    dest: str
    files: int = 0
    size_bytes: int = 0
    sent_bytes: int = 0
    kept_bytes: int = 0
    """What an earlier try had brought there."""
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Plan:
    """The copy of one version."""

    target: Folder
    version: str
    transfers: list[Transfer]
    predictions: list[PredictionsCopy]
    written: dict[str, bytes]
    """The files that only a copy has, or that it has otherwise. The last is its manifest."""


def copy(url: str, dest: str, all_rows: bool = False, show: Callable[[Copied], None] = lambda _: None) -> Copied:
    """Copy a version and its stages. `show` is called as the result grows."""
    (folder, manifest), target = open_version(url), Folder(dest)
    _check_target(target, manifest.version)
    result = Copied(manifest.version, redact(dest))
    stages = open_stages(folder, manifest) if manifest.stages else {}
    versions = [(target / f"{STAGES}/{name}", *stage) for name, stage in stages.items()] + [(target, folder, manifest)]
    try:
        plans = [_plan(*version, all_rows, result.warnings) for version in versions]
        result.files = sum(len(plan.transfers) for plan in plans)
        result.size_bytes = sum(transfer.expected.size_bytes for plan in plans for transfer in plan.transfers)
        predictions = [split for plan in plans for split in plan.predictions]
        result.files += sum(len(split.annotated.files) for split in predictions)
        result.size_bytes += sum(split.count_bytes() for split in predictions)
        missing_bytes = result.size_bytes - (held_bytes(target) if target.is_local else 0)
        require_room(target, "The copy", missing_bytes, "Free space there, or name another disk or a URL.")
        for plan in reversed(plans):
            write_record(plan.target, MARKER, CopyMarker(plan.version))
        _send([transfer for plan in plans for transfer in plan.transfers], predictions, result, show)
    except DamagedFile as error:
        raise DataError(f"{error} Nothing damaged was copied. {repair_advice(folder)}") from None
    for plan in plans:
        _finish(plan)
    result.warnings = list(dict.fromkeys(result.warnings))
    return result


def _check_target(target: Folder, version: str) -> None:
    """Accept a new or empty folder, or a copy of the same version. No one else's file is ever written over."""
    shown = redact(target.url)
    if target.is_local and exists(target.url) and not is_folder(target.url):
        raise BlendFileError(f"{shown} is a file. Name a new folder.")
    if is_copy(target):
        if (marker := read_record(target, MARKER, CopyMarker)) and marker.version == version:
            return
        held = f"version {marker.version}" if marker else "an unknown version"
        raise BlendFileError(f"{shown} holds a copy of {held}, and this is version {version}. Name a new folder.")
    if target.is_local:
        names = sorted(os.listdir(target.url)) if exists(target.url) else []
    else:
        names = [file.name for file in target.files()]
    if others := [name for name in names if not name.startswith(".") and name != "lost+found"]:
        raise BlendFileError(
            f"{shown} is not empty: it has {some_of(others, 3)}. Name a new folder, such as {shown}/{version}."
        )


def _plan(target: Folder, folder: Folder, manifest: Manifest, all_rows: bool, warnings: list[str]) -> _Plan:
    store = Folder(manifest.store)
    left_out = (*PATH_LISTS, f"{STAGES}/")  # the stages' whole copies take the place of their pages
    own = {name: file for name, file in manifest.files.items() if not name.startswith(left_out)}
    tokens, records, counted = token_files(manifest), dict[str, FileSum](), dict[str, bytes]()
    if not manifest.is_copy:  # a copy lists these among its own files
        records = tracing_files(manifest, warnings)
        size_bytes = sum(file.size_bytes for file in tokens.values())
        counted = count_rows(manifest, target / DATA, None if all_rows else size_bytes, warnings)
    predictions = [PredictionsCopy(store, target / DATA, entry) for entry in annotation_entries(manifest)]
    names = [*own, *records, *tokens, *(stage.name for stage in manifest.stages)]
    names += [name for split in predictions for name in (split.annotated.name, split.annotated.cache)]
    if outside := [name for name in names if ".." in name.split("/")]:
        raise DataError(f"{redact(folder.path(MANIFEST))} is damaged: it names {outside[0]}, outside its folder.")
    own_edits, record_edits = without_items(manifest, folder, own), without_items(manifest, store, records)
    transfers = [Transfer(folder, target, name, file) for name, file in own.items() if name not in own_edits]
    transfers += [
        Transfer(store, target / DATA, name, file)
        for name, file in (records | tokens).items()
        if name not in record_edits
    ]
    written = own_edits | {f"{DATA}/{name}": data for name, data in (record_edits | counted).items()}
    files = own | {f"{DATA}/{name}": file for name, file in records.items()}
    files |= {name: sum_of_bytes(data) for name, data in written.items()}
    # Edited as JSON, so that the fields of a later release survive.
    edited = json.loads(folder.read(MANIFEST)) | {"is_copy": True, "store": DATA, "files": msgspec.to_builtins(files)}
    if edited["version"] != manifest.version:
        raise DataError(f"{redact(folder.url)} was replaced by another version meanwhile. Run the command again.")
    written[MANIFEST] = encode_manifest({name: value for name, value in edited.items() if name != SEAL})
    return _Plan(target, manifest.version, transfers, predictions, written)


@contextlib.contextmanager
def _threads() -> Iterator[ThreadPoolExecutor]:
    """Give a pool that starts nothing more once the block has failed or been interrupted."""
    pool = ThreadPoolExecutor(_AT_ONCE)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def _send(
    transfers: list[Transfer], predictions: list[PredictionsCopy], result: Copied, show: Callable[[Copied], None]
) -> None:
    lock = threading.Lock()

    def note_bytes(size_bytes: int, was_sent: bool) -> None:
        with lock:
            result.sent_bytes += size_bytes if was_sent else 0
            result.kept_bytes += 0 if was_sent else size_bytes
            show(result)

    # Only the second pool holds data. It closes first, which ends the files that are waiting for it.
    with _threads() as files, _threads() as blocks:
        for done in as_completed([files.submit(transfer.run, blocks, note_bytes) for transfer in transfers]):
            done.result()
    for split in predictions:
        split.run(note_bytes)


def _finish(plan: _Plan) -> None:
    for name, data in plan.written.items():
        if plan.target.read_if_there(name) != data:
            plan.target.write(name, data)
            if plan.target.read(name) != data:
                raise DataError(f"{redact(plan.target.path(name))} does not hold what was written to it.")


def without_items(manifest: Manifest, folder: Folder, files: Mapping[str, FileSum]) -> dict[str, bytes]:
    """Give those of `files` that may quote items or dropped documents, without the quotes. Their rows and ids stay."""
    quoting = [source for source in manifest.sources if source.benchmark_hits or source.has_distributions]
    edits = {"contamination.jsonl": _edit_hits, "report.html": _edit_report} if quoting else {}
    store = f"{DATA}/" if manifest.is_copy else ""
    edits |= {f"{store}{source.tokenized}/{MANIFEST}": _edit_record for source in quoting}
    return {name: edit(_read(folder, name, files[name])) for name, edit in edits.items() if name in files}


def _read(folder: Folder, name: str, expected: FileSum) -> bytes:
    data = folder.read_if_there(name)
    if data is None or sum_of_bytes(data) != expected:
        raise DamagedFile(f"{redact(folder.path(name))} is missing or damaged.")
    return data


def _edit_hits(data: bytes) -> bytes:
    return "".join(json.dumps(json.loads(line) | {"item_text": ""}) + "\n" for line in data.splitlines()).encode()


def _edit_report(data: bytes) -> bytes:
    return _QUOTING_SECTION.sub(lambda section: _ITEM_TEXT.sub(b"", section[0]), data)


def _edit_record(data: bytes) -> bytes:
    record = {name: value for name, value in json.loads(data).items() if name != SEAL}
    for distribution in record.get("distributions", []):
        distribution["examples"] = [example | {"text": ""} for example in distribution["examples"]]
    return encode_record(record | {"hits": [hit | {"item_text": ""} for hit in record["hits"]]})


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
