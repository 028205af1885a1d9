"""The layout of a self-contained copy. It has no links and no path to itself, so any tool can move it.

COPY/                   the version's own files; the manifest's `store` is relative
  tokenblend-copy.json  written first, while manifest.json is written last
  data/                 the entries of the store that the version needs
  stages/NAME/          in place of data/: a whole copy of each stage
"""

import msgspec

from tokenblend.errors import BlendFileError, redact
from tokenblend.fs.folder import Folder

MARKER = "tokenblend-copy.json"
DATA = "data"
PATH_LISTS = ("data_blend.txt", "per_split.json")
"""A copy leaves them out: after a move, their absolute paths would lead a trainer to another folder."""


class CopyMarker(msgspec.Struct):
    version: str


def is_copy(folder: Folder) -> bool:
    return folder.size_bytes(MARKER) is not None


def refuse_copy_as_output(output: Folder) -> None:
    if is_copy(output):
        raise BlendFileError(
            f"{redact(output.url)} is a copy of one version, and a run would write over it. Choose another "
            "--output-dir."
        )


def refuse_copy_as_store(store: Folder) -> None:
    parent, _, name = store.url.rpartition("/")
    if name == DATA and is_copy(Folder(parent)):
        raise BlendFileError(
            f"{redact(store.url)} holds the tokens of a copy, and is no store. Give another --store. To free a copy's "
            "space, delete its folder."
        )
