"""Recognizes files that lie among a source's data and are not data, or not for training."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Iterator

from tokenblend.errors import DataError, redact
from tokenblend.fs.filesystems import is_local
from tokenblend.sources.extensions import EXTENSIONS, extension_of
from tokenblend.sources.files import InputFile
from tokenblend.sources.listing.globs import is_glob
from tokenblend.wording import counted, some_of

NEVER_DATA = re.compile(
    r"(^|/)(\.|__MACOSX/|_temporary/|_SUCCESS|_(common_)?metadata$|_(started|committed)_|~\$"
    r"|(readme|licen[cs]e|notice|changelog|md5sums|sha\d*sums|checksums?)(\.(md|txt|rst))?$"
    r"|(thumbs\.db|desktop\.ini|dataset_infos?\.json|dataset_dict\.json|cache-[0-9a-f]{16}\w*\.arrow)$)"
    r"|\.(crc|md5|sha\d*)$",
    re.IGNORECASE,
)
RARELY_DATA = re.compile(
    r"(^|/)(manifest|metadata|stats|state|index|schema|config)\.json$"
    r"|\.(py|sh|ipynb|ya?ml|toml|log|lock|png|jpe?g|svg|pdf|html?|tmp|bak|done)$",
    re.IGNORECASE,
)
_FOR_EVALUATION = re.compile(r"(^|[/_.-])(test|val|valid|validation|dev|eval)([/_.-]|$)", re.IGNORECASE)


def without_strays(path: str, found: list[InputFile], format: str | None) -> tuple[list[InputFile], list[str]]:
    """Return the data files, and the names of those left out that a user might have meant."""
    if [file.url for file in found] == [path]:
        return found, []
    if any("_delta_log/" in file.name for file in found):
        raise DataError(
            f"{redact(path)} is a Delta table, whose folder also holds deleted rows. "
            "Export it to Parquet, or name its current files."
        )
    found = [file for file in found if not NEVER_DATA.search(file.name)]
    if is_glob(path) and re.search(r"\.\w+$", path):  # the user chose the extension
        return found, []
    types = {file.url: EXTENSIONS.get(extension_of(file.name)) for file in found}
    notes_beside_data = format != "text" and bool(set(types.values()) - {"text", None})

    def is_stray(file: InputFile) -> bool:
        return bool(RARELY_DATA.search(file.name)) or (notes_beside_data and types[file.url] == "text")

    return [file for file in found if not is_stray(file)], [file.name for file in found if is_stray(file)]


def of_other_types(names: Iterable[str], chosen: Iterable[str]) -> list[str]:
    """Name the files beside the chosen ones that have another type. `datasets` leaves those out without a word."""
    folders, extensions = set(), set()
    for name in chosen:
        folders.add(posixpath.dirname(name))
        extensions.add(extension_of(name))
    return sorted(name for name in names if posixpath.dirname(name) in folders and extension_of(name) not in extensions)


def skipped_warnings(names: Iterable[str]) -> list[str]:
    skipped = [name for name in names if not NEVER_DATA.search(name)]
    note = f"Skipped {counted(len(skipped), 'file')} that did not look like data: {some_of(skipped)}."
    return [note] if skipped else []


def warnings_about(files: list[InputFile]) -> Iterator[str]:
    """Warn of training files that were most likely not meant."""
    evaluation = [file.name for file in files if _FOR_EVALUATION.search(file.name)]
    if evaluation and any("train" in file.name.lower() and file.name not in evaluation[:100] for file in files):
        yield f"Trained on, though named like evaluation data: {some_of(evaluation)}. Narrow the path if that is wrong."
    stamps = Counter(file.stamp for file in files if is_local(file.url))  # a local stamp holds the inode
    if linked := [file.name for file in files if stamps[file.stamp] > 1]:
        yield f"Links lead to the same file, so its documents repeat: {some_of(linked)}."
