"""Checks a manifest of the first release. It has no seal, but its version's name is a hash of it."""

import json
from collections.abc import Mapping

from tokenblend.fs.checksums import FileSum, sum_of_bytes
from tokenblend.fs.folder import Folder
from tokenblend.hashing import key_of
from tokenblend.store.layout import MANIFEST

_HASHED_FILES = ("data_blend.txt", "per_split.json", "config.yaml", "bad_records.jsonl")


def released_manifest_holds(version: Folder, files: Mapping[str, FileSum], prefixes: list[tuple[float, str]]) -> bool:
    """Tell whether the manifest may be as it was written, given the files and weighted prefixes that it lists."""
    contents = {name: version.read_if_there(name) or b"" for name in _HASHED_FILES if name in files}
    if "per_split.json" not in contents or any(sum_of_bytes(data) != files[name] for name, data in contents.items()):
        return True  # there is no telling, and `verify` names that file
    texts = {name: data.decode("utf-8", "surrogateescape") for name, data in contents.items()}
    fields = json.loads(version.read(MANIFEST))
    del fields["format_version"]
    if key_of(fields | {"version": "", "files": {}}, texts)[:20] == fields["version"]:
        return True
    # Paths that were edited after a move change the hash. Then the weights must still be those that Megatron is given.
    listed = json.loads(texts["per_split.json"])["train"]
    was_moved = not listed[1].startswith(f"{fields['store']}/")
    return was_moved and listed[::2] == [f"{weight:.12g}" for weight, _ in prefixes]
