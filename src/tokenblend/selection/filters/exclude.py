"""`exclude`: documents that are named by their ids."""

import json
import re
from collections.abc import Iterator

import numpy as np

from tokenblend.errors import BlendFileError, redact
from tokenblend.fs.folder import Folder
from tokenblend.hashing import checksum, key_of
from tokenblend.selection.filters.filter import Filter
from tokenblend.selection.filters.listed import Listed, save_sorted
from tokenblend.spec.loading import names_ids_file
from tokenblend.store.layout import Store

_ID = re.compile("[0-9a-f]{16}")


class Excluded(Filter, frozen=True):
    reason = "excluded"
    packed_ids: bytes

    def key(self) -> str:
        return key_of(self.reason, self.version, checksum(self.packed_ids))

    def prepared(self, store: Store) -> Filter:
        return _ExcludedList(ids=save_sorted(np.frombuffer(self.packed_ids, "<u8"), store))


class _ExcludedList(Listed, frozen=True):
    reason = Excluded.reason


def read_excluded_ids(exclude: str | list[str] | None) -> bytes:
    """Give the ids that `exclude` lists, itself or in files, sorted and packed."""
    ids = []
    for location, line in _located_lines(exclude or []):
        id = line.partition("#")[0].strip().strip(",\"'").lower()
        if not id:
            continue
        if not _ID.fullmatch(id):
            raise BlendFileError(
                f"{location}: {id[:40]!r} is no document id. Give 16 hexadecimal digits, as `trace` prints them."
            )
        ids.append(int(id, 16))
    return np.array(sorted(set(ids)), "<u8").tobytes()


def _located_lines(exclude: str | list[str]) -> Iterator[tuple[str, str]]:
    for position, item in enumerate([exclude] if isinstance(exclude, str) else exclude, 1):
        if names_ids_file(item):
            shown = redact(item)
            yield from ((f"{shown}, line {number}", line) for number, line in enumerate(_lines_of(item), 1))
        else:
            yield f"`exclude`, item {position}", item


def _lines_of(url: str) -> list[str]:
    parent, _, name = url.rpartition("/")
    raw = Folder(parent).read_if_there(name)
    if raw is None:
        raise BlendFileError(f"`exclude`: there is no file at {redact(url)}. Give a file of ids, or a list of them.")
    return raw.decode(json.detect_encoding(raw), "replace").splitlines()
