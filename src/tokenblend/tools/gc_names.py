"""The names that tokenblend makes. `gc` deletes no others: a store may be a folder that holds other things too."""

import re

from tokenblend.export.formats.format import all_formats
from tokenblend.fs.folder import Folder, Listed
from tokenblend.store import scores
from tokenblend.store.annotations import TABLE_PATTERN
from tokenblend.store.columns import COLUMNS
from tokenblend.store.gathered import PIECE_PATTERN
from tokenblend.store.layout import FINISHED_SHARD, INPUTS, MANIFEST, SELECTION, STAGES, TOP_LEVEL
from tokenblend.store.predictions import FILE_PATTERN
from tokenblend.store.prefixes import HASH_PATTERN

_KEY, _TEMPORARY = "[0-9a-f]{32}", r"\.[0-9a-f-]+(\.upload)?\.tmp"
_SOURCE_ENTRY = rf"[^/]+/[^/]+/(full|tokens\d+|documents\d+)-{_KEY}"
_TOP_LEVEL = "|".join(map(re.escape, TOP_LEVEL))
_OWN_NAMES = {
    "tokenized": rf"{_SOURCE_ENTRY}/({MANIFEST}|{SELECTION}|{_TEMPORARY})",
    "origins": rf"{_KEY}/({MANIFEST}|sample|(train|valid)-\d+|{_TEMPORARY})",
    "annotations": rf"{_KEY}/({MANIFEST}|{TABLE_PATTERN}|{_TEMPORARY})",
    "predictions": rf"{_KEY}/({FILE_PATTERN}|{_TEMPORARY})",
    "gathered": rf"{_KEY}/({MANIFEST}|{PIECE_PATTERN}|{_TEMPORARY})",
    "scores": rf"{_KEY}/({scores.FILE_PATTERN}|{_TEMPORARY})",
    "tokenizers": rf"{_KEY}/.+",
    "chunks": rf"[0-9a-f]{{16}}/[0-9a-f]{{2}}/({_KEY}(\.index)?|{_TEMPORARY})",
    "memos": rf"[\w-]+/(.*{_KEY}|(.*/)?{_TEMPORARY})",
    "published": r"[0-9a-f]{16}-[0-9a-f]{20}\.json",
}


def _pattern_of(kind: str) -> str:
    if kind == "merged":
        part = rf"(train|valid)(-\d+)?(-{HASH_PATTERN})?\.(bin|idx|json|{'|'.join(COLUMNS)})"
        return rf"{_SOURCE_ENTRY}/({MANIFEST}|{part}|{_TEMPORARY})"
    if kind not in ("exports", "versions"):
        return _OWN_NAMES[kind]
    formats = all_formats()
    shard = "|".join(format.file_pattern() for format in formats.values())
    if kind == "exports":
        return rf"\w+-{_KEY}/({MANIFEST}|{shard}|{FINISHED_SHARD}|([\w.]+/)?{_TEMPORARY})"
    return rf"({STAGES}/[^/]+/)?({_TOP_LEVEL})|{INPUTS}|tokenizer/.+|({'|'.join(formats)})/({shard})|(.*/)?{_TEMPORARY}"


def own_files(folder: Folder, kind: str) -> list[Listed]:
    """List tokenblend's files in a store's folder of that name or, for "versions", in one version."""
    own = re.compile(_pattern_of(kind))
    return [file for file in folder.files() if own.fullmatch(file.name)]
