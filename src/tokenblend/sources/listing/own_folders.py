"""Keeps a blend's output folder and store out of its input, by whatever links they are reached."""

import functools
import os
import re
from collections.abc import Sequence

from tokenblend.errors import DataError, redact
from tokenblend.fs.filesystems import is_local
from tokenblend.fs.local import is_link
from tokenblend.sources.files import InputFile
from tokenblend.sources.listing.globs import split_glob
from tokenblend.store.layout import KINDS, SWEEP, SWEEP_INDEX, TOP_LEVEL
from tokenblend.wording import counted, some_of

_IN_STORE = rf"({'|'.join(KINDS)}|published|leases)/"
_IN_OUTPUT = (
    rf"({SWEEP}/[^/]+/)?(versions/[0-9a-f]{{20}}|\.locks/|({'|'.join(TOP_LEVEL)})$)"
    rf"|{SWEEP}/({SWEEP_INDEX}|weights\.csv)$"
)


def without_own(
    path: str, found: list[InputFile], own_folders: Sequence[str]
) -> tuple[list[InputFile], list[InputFile]]:
    """Return the files that may be read, and those in `own_folders` that may not though they could be the user's.

    The first of `own_folders` is the store, and the others are output folders. A path that starts within one of them
    is meant to read the user's files there, and one that starts within what tokenblend wrote is meant to read that.
    """
    real_folder = functools.cache(lambda url: os.path.realpath(url) if is_local(url) else url)

    def real_file(url: str) -> str:
        folder, _, name = url.rpartition("/")
        return os.path.realpath(url) if is_local(url) and is_link(url) else f"{real_folder(folder)}/{name}"

    root, pattern = split_glob(path)
    start, own = f"{real_folder(root)}/", [f"{real_folder(folder)}/" for folder in own_folders]
    if not pattern and start in own:
        raise DataError(f"{redact(path)} is also the output folder or the store. Give those a folder of their own.")
    places = (f"{re.escape(folder)}({_IN_OUTPUT if number else _IN_STORE})" for number, folder in enumerate(own))
    is_written = re.compile("|".join(places)).match
    if not own or is_written(start) or is_written(start[:-1]):
        return found, []
    avoided = tuple(folder for folder in own if not start.startswith(folder))
    placed = [(file, real) for file in found if not is_written(real := real_file(file.url))]
    return (
        [file for file, real in placed if not real.startswith(avoided)],
        [file for file, real in placed if real.startswith(avoided)],
    )


def own_warnings(names: list[str]) -> list[str]:
    note = f"Skipped {counted(len(names), 'file')} in the blend's own output folder or store: {some_of(names)}."
    return [note] if names else []
