"""The blend's rules for choosing documents, pinned: the sample order, `dedup`, `exclude`, `decontaminate`, `after`."""

import json
import re
from collections.abc import Iterator

import msgspec
import numpy as np

from tokenblend.errors import BlendFileError, redact
from tokenblend.fs.folder import Folder
from tokenblend.selection.after import After
from tokenblend.selection.benchmarks.stored import Benchmarks
from tokenblend.spec.checked import Spec
from tokenblend.spec.loading import names_ids_file
from tokenblend.store import keys

_ID = re.compile("[0-9a-f]{16}")


class Rules(msgspec.Struct, frozen=True):
    sampling: str
    dedup: str | None
    packed_excluded: bytes
    """The excluded ids, sorted."""
    benchmarks: Benchmarks | None
    after: After | None
    warnings: list[str]

    def used_tokens(self, name: str) -> int:
        """Count what the blends in `after` took of their source of this name, which is most likely the same."""
        manifests = self.after.manifests if self.after else []
        return sum(one.counts.tokens for manifest in manifests for one in manifest.sources if one.name == name)

    @property
    def key(self) -> str:
        benchmarks_key = self.benchmarks.key if self.benchmarks else None
        after_keys = self.after.trained_or_held_out.keys if self.after else None
        return keys.rules_key(self.sampling, self.dedup, self.packed_excluded, benchmarks_key, after_keys)


def resolve_rules(spec: Spec, benchmarks: Benchmarks | None, after: After | None, excluded: bytes | None) -> Rules:
    """`excluded` are the ids that a version recorded, in place of those that `exclude` names today."""
    blend, warnings = spec.blend, list(benchmarks.warnings) if benchmarks else []
    excluded = _excluded_ids(blend.exclude) if excluded is None else excluded
    if isinstance(blend.exclude, str) and not excluded:
        warnings.append(f"`exclude`: {redact(blend.exclude)} lists no id, so nothing is excluded.")
    return Rules(blend.sampling, blend.dedup, excluded, benchmarks, after, warnings)


def _excluded_ids(exclude: str | list[str] | None) -> bytes:
    ids = []
    for place, line in _placed_lines(exclude or []):
        if not (id := line.partition("#")[0].strip().strip(",\"'").lower()):
            continue
        if not _ID.fullmatch(id):
            raise BlendFileError(
                f"{place}: {id[:40]!r} is no document id. Give 16 hexadecimal digits, as `trace` prints them."
            )
        ids.append(int(id, 16))
    return np.unique(np.array(ids, "<u8")).tobytes()


def _placed_lines(exclude: str | list[str]) -> Iterator[tuple[str, str]]:
    for position, item in enumerate([exclude] if isinstance(exclude, str) else exclude, 1):
        if names_ids_file(item):
            shown = redact(item)
            yield from ((f"{shown}, line {number}", line) for number, line in enumerate(_lines_of(item), 1))
        else:
            yield f"`exclude`, item {position}", item


def _lines_of(url: str) -> list[str]:
    parent, _, name = url.rpartition("/")
    if (raw := Folder(parent).read_if_there(name)) is None:
        raise BlendFileError(f"`exclude`: there is no file at {redact(url)}. Give a file of ids, or a list of them.")
    return raw.decode(json.detect_encoding(raw), "replace").splitlines()
