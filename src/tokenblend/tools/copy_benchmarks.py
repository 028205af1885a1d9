"""Takes the text of benchmark items out of a copy, which would otherwise spread what `decontaminate` kept out."""

import json
import re
from collections.abc import Mapping

from tokenblend.errors import redact
from tokenblend.fs.checksums import DamagedFile, FileSum, sum_of_bytes
from tokenblend.fs.folder import Folder
from tokenblend.store.copies import DATA
from tokenblend.store.layout import MANIFEST
from tokenblend.store.manifest import Manifest
from tokenblend.store.records import SEAL, encode_record

_HITS_SECTION = re.compile(rb"<section><h2>Benchmark hits</h2>.*?</section>", re.DOTALL)
_ITEM_TEXT = re.compile(rb'<br><span class="soft">[^<]*</span>')


def without_items(manifest: Manifest, folder: Folder, files: Mapping[str, FileSum]) -> dict[str, bytes]:
    """Give those of `files` that may quote items, without the quotes. Each hit still names its item's row."""
    quoting = [source for source in manifest.sources if source.benchmark_hits]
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
    return _HITS_SECTION.sub(lambda section: _ITEM_TEXT.sub(b"", section[0]), data)


def _edit_record(data: bytes) -> bytes:
    record = {name: value for name, value in json.loads(data).items() if name != SEAL}
    return encode_record(record | {"hits": [hit | {"item_text": ""} for hit in record["hits"]]})
