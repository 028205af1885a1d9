"""inputs.jsonl.gz: what a version was made from, so that it can be made again after its inputs have grown.

The first line describes the tokenizer and each source, and every further line is a list of files. Each line is a gzip
member of its own, so a long list is compressed once for all the variants of a sweep.
"""

import gzip
import json
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import yaml

from tokenblend.errors import DataError, redact
from tokenblend.fs.checksums import sum_of_bytes
from tokenblend.fs.folder import Folder
from tokenblend.fs.spill import batched
from tokenblend.functions.function import Function, Module
from tokenblend.hashing import key_of, streamed_key_of
from tokenblend.spec.filters import as_published
from tokenblend.store.layout import INPUTS
from tokenblend.store.manifest import Manifest
from tokenblend.store.records import FORMAT_VERSION
from tokenblend.store.tokenizers import Tokenizer


class RecordedFile(msgspec.Struct, frozen=True, omit_defaults=True):
    url: str
    """Without passwords and signatures."""
    name: str
    size_bytes: int
    stamp: str
    """As it was when the version was first written. It is in no key, so touching a file publishes nothing."""
    companions: tuple["RecordedFile", ...] = ()
    continues_a_shard: bool = False
    streamed: dict[str, Any] | None = None
    """For a split that `datasets` streams: how to load it."""


class FileList(msgspec.Struct):
    key: str
    commit: str | None
    files: list[RecordedFile]


class SourceInputs(msgspec.Struct, frozen=True, omit_defaults=True):
    places: list[str]
    """The paths and globs under which its files were found."""
    train: str
    valid: str | None = None
    """These two are keys of lists of files."""
    chat_template: str | None = None
    """The text of its own template."""
    delimiter_id: int | None = None
    """For token shards: what `tokenized_with` gave."""


class TokenizerInputs(msgspec.Struct):
    folder_key: str
    description: Tokenizer
    replaced: dict[str, str]
    """The saved files that the version's tokenizer/ has otherwise, because it carries the blend's chat template."""


class RecordedFunction(msgspec.Struct):
    key: str
    without_sources: Function
    """Those are plain files of the version, for people to read before they trust them."""

    def file_name(self, module_file: str) -> str:
        return f"code/{self.key[:8]}/{module_file}"


class RecordedScorer(msgspec.Struct):
    key: str
    commit: str | None = None
    """Of a model on the Hub."""


class Header(msgspec.Struct):
    tokenizer: TokenizerInputs
    sources: dict[str, SourceInputs]
    benchmarks: dict[str, SourceInputs]
    excluded: list[str]
    format_version: int = FORMAT_VERSION
    functions: dict[str, RecordedFunction] | msgspec.UnsetType = msgspec.UNSET
    """By their names in config.yaml."""
    scorers: dict[str, RecordedScorer] | msgspec.UnsetType = msgspec.UNSET


class PackedList(NamedTuple):
    key: str
    line: bytes


@dataclass(frozen=True)
class Inputs:
    header: Header
    packed_lists: Mapping[str, bytes]
    """By key. A list is parsed only when it is asked for."""

    def files(self, key: str) -> FileList:
        return msgspec.convert(json.loads(self.packed_lists[key]), FileList)

    def all_files(self, source: SourceInputs) -> Iterator[RecordedFile]:
        lists = (self.files(key) for key in (source.train, source.valid) if key)
        return (file for files in lists for file in files.files)


def pack_list(commit: str | None, files: Callable[[], Iterator[RecordedFile]]) -> PackedList:
    """Pack a FileList, holding a few of its files at a time."""

    def without_stamp(file: RecordedFile) -> list[object]:
        return [file.url, file.name, file.size_bytes, file.continues_a_shard, *map(without_stamp, file.companions)]

    def texts() -> Iterator[str]:
        yield _as_json(FileList(key, commit, [])).removesuffix("]}")
        for number, batch in enumerate(batched(files(), 1024)):
            yield ("," if number else "") + _as_json(batch)[1:-1]
        yield "]}"

    key = streamed_key_of(commit, map(without_stamp, files()))
    return PackedList(key, _packed_line(texts()))


def pack_inputs(header: Header, lists: Iterable[PackedList]) -> bytes:
    return b"".join([_packed_line([_as_json(header)]), *dict(lists).values()])


def inputs_key(header: Header) -> str:
    """Key the lists of files and the code. The rest needs no file, and serves for as long as the tokens stay."""
    groups = (header.sources, header.benchmarks)
    lists = [{name: [source.train, source.valid] for name, source in group.items()} for group in groups]
    return key_of(lists, *sorted(function.key for function in (header.functions or {}).values()))


def record_functions(functions: Mapping[str, Function]) -> tuple[dict[str, RecordedFunction], dict[str, bytes]]:
    """Give the header's entries, and the version's files."""
    records, files = {}, dict[str, bytes]()
    for name, function in functions.items():
        empty = {file: Module(module.path, b"") for file, module in function.modules.items()}
        records[redact(name)] = record = RecordedFunction(
            function.key, msgspec.structs.replace(function, modules=empty)
        )
        files |= {record.file_name(file): module.source for file, module in function.modules.items()}
    return records, files


def read_function(folder: Folder, manifest: Manifest, header: Header, name: str) -> Function:
    record = (header.functions or {})[name]
    modules = {
        file: Module(module.path, _read_checked(folder, manifest, record.file_name(file)))
        for file, module in record.without_sources.modules.items()
    }
    return msgspec.structs.replace(record.without_sources, modules=modules)


def _as_json(record: object) -> str:
    # `json`, since msgspec refuses a file name that is not UTF-8.
    return json.dumps(msgspec.to_builtins(record), separators=(",", ":"))


def _packed_line(texts: Iterable[str]) -> bytes:
    member = zlib.compressobj(level=4, wbits=31)  # gzip's framing
    return b"".join([*(member.compress(text.encode()) for text in texts), member.compress(b"\n"), member.flush()])


def read_inputs(folder: Folder, manifest: Manifest) -> Inputs:
    if INPUTS not in manifest.files:
        raise DataError(f"Version {manifest.version} records no input files. One that a run publishes today does.")
    first, *lines = gzip.decompress(_read_checked(folder, manifest, INPUTS)).splitlines()
    keys = (line.split(b'"', 4)[3].decode() for line in lines)  # each starts {"key":"...
    return Inputs(msgspec.convert(json.loads(first), Header), dict(zip(keys, lines, strict=True)))


def read_config(folder: Folder, manifest: Manifest) -> dict[str, Any]:
    """Read the keys that a version ran with."""
    return as_published(yaml.safe_load(_read_checked(folder, manifest, "config.yaml")))


def _read_checked(folder: Folder, manifest: Manifest, name: str) -> bytes:
    """Read one of a version's small files, as it was published."""
    data = folder.read_if_there(name)
    if data is None or sum_of_bytes(data) != manifest.files.get(name):
        raise DataError(
            f"{redact(folder.path(name))} is missing, or is not what was published. Restore it from a copy. To run an "
            "edited config.yaml, name it as the blend file."
        )
    return data
