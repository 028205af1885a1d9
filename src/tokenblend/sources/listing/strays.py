"""Recognizes files that lie among a source's data and are not data."""

import json
import posixpath
import re
from collections.abc import Collection, Iterable

from tokenblend.errors import DataError, redact
from tokenblend.sources.extensions import EXTENSIONS, extension_of
from tokenblend.sources.files import InputFile
from tokenblend.sources.listing.globs import Glob, split_glob
from tokenblend.wording import counted, some_of

ABOUT_THE_DATA = re.compile(
    r"(^|/)((readme|licen[cs]e|notice|changelog|(?-i:COPYING|CONTRIBUTING|CITATION|CODE_OF_CONDUCT|DATASHEET))"
    r"|(?-i:README|LICEN[CS]E|NOTICE)[_-][\w-]+"
    r"|((?-i:README|LICEN[CS]E)[._-][\w.-]+|readme[._-][a-z]{2}([_-][a-z]{2,4})?)(?=\.(md|txt|rst)$))"
    r"(\.(md|txt|rst))?$",
    re.IGNORECASE,
)
"""Also in translation, as README_zh.md is. Capitals tell LICENSE-MIT from a topic such as license-plates.txt."""
NEVER_DATA = re.compile(
    rf"{ABOUT_THE_DATA.pattern}|(^|/)(\.|__MACOSX/|_temporary/|_SUCCESS|_(common_)?metadata$|_(started|committed)_|~\$"
    r"|(md5sums|sha\d*sums|checksums?)(\.(md|txt|rst))?$"
    r"|(thumbs\.db|desktop\.ini|dataset_infos?\.json|dataset_dict\.json|cache-[0-9a-f]{16}\w*\.arrow)$)"
    r"|\.(crc|md5|sha\d*)$",
    re.IGNORECASE,
)
OF_OTHER_TOOLS = re.compile(
    r"(^|/)(\._|__MACOSX/|\.(git|hg|svn|dvc|cache|huggingface|venv|snapshot|ipynb_checkpoints)/)"
)
"""What is not worth naming, whatever it looks like."""
RARELY_DATA = re.compile(
    r"(^|/)(manifest|metadata|stats|state|index|schema|config)\.json$"
    r"|\.(py|sh|ipynb|ya?ml|toml|log|lock|png|jpe?g|svg|pdf|html?|tmp|bak|done)$",
    re.IGNORECASE,
)
_MAY_BE_DOCUMENTS = ("txt", "text", "md", "html", "htm", "py")
_MANY_DOCUMENTS, _LONGEST_NOTES_BYTES = 20, 32 << 10


def without_strays(path: str, found: list[InputFile], format: str | None) -> tuple[list[InputFile], list[str]]:
    """Return the data files, and the names of those left out that a user might have meant."""
    if [file.url for file in found] == [path]:
        return found, []
    if any("_delta_log/" in file.name for file in found):
        raise DataError(
            f"{redact(path)} is a Delta table, whose folder also holds deleted rows. "
            "Export it to Parquet, or name its current files."
        )
    glob = Glob(split_glob(path)[1])
    passed_over = [file for file in found if is_ruled_out(file.name, glob, NEVER_DATA)]
    found = [file for file in found if not is_ruled_out(file.name, glob, NEVER_DATA)] if passed_over else found
    types = {file.url: EXTENSIONS.get(extension_of(file.name)) for file in found}
    has_records = any(types[file.url] not in ("text", None) and not RARELY_DATA.search(file.name) for file in found)
    notes_beside_data = format != "text" and has_records

    def is_stray(file: InputFile) -> bool:
        if chooses_extension and glob.matches(file.name):
            return False
        return bool(RARELY_DATA.search(file.name)) or (notes_beside_data and types[file.url] == "text")

    chooses_extension = glob.chooses_extension
    strays = {file.name for file in found if is_stray(file)}
    kept = [file for file in found if file.name not in strays]
    unread = [file.name for file in passed_over if not file.stamp and not OF_OTHER_TOOLS.search(file.name)]
    alike = like_the_data([file.name for file in passed_over if file.stamp], (file.name for file in kept))
    return kept, sorted([*unread, *alike, *strays])


def are_more_than_notes(texts: Collection[InputFile], data: Collection[InputFile]) -> bool:
    """Tell whether the texts beside other data are too many or too large to be notes about it."""
    text_bytes, data_bytes = (sum(file.size_bytes for file in files) for files in (texts, data))
    return (
        len(texts) >= max(_MANY_DOCUMENTS, len(data) + 1)
        or (len(texts) >= 3 and text_bytes > data_bytes)
        or text_bytes > max(_LONGEST_NOTES_BYTES, data_bytes / 10)
    )


def refuse_to_skip_documents(key: str, path: str, skipped: list[InputFile], kept: list[InputFile]) -> None:
    """Raise if what `path`, the value of `key`, would skip may as well be the data as what it would read."""
    documents = [file for file in skipped if extension_of(file.name) in _MAY_BE_DOCUMENTS]
    if not kept or not are_more_than_notes(documents, kept):
        return

    def line(files: list[InputFile]) -> str:
        endings = {re.sub(r".*?(\.\w+(\.(gz|gzip|zstd?|xz|bz2))?)?$", r"\1", file.name, count=1) for file in files}
        everything = re.sub(r"(/\*+)*/?$", "", f"/{redact(path)}", count=1)[1:]
        globs = [f"{everything}/**/*{ending}" if everything else f"**/*{ending}" for ending in sorted(endings)]
        if everything.endswith("*"):  # it matches files, and not only their folder
            globs = [f"{everything}{ending}" for ending in sorted(endings)]
        return f"{key}: {json.dumps(globs if len(globs) > 1 else globs[0], ensure_ascii=False)}"

    raise DataError(
        f"{redact(path)} holds {counted(len(documents), 'text file')} ({some_of((text.name for text in documents), 2)})"
        f" beside other data ({some_of((file.name for file in kept), 2)}). Say which is meant, or give each a source.\n"
        f"For the texts:\n  {line(documents)}\n  format: text\nFor the other data:\n  {line(kept)}"
    )


def is_ruled_out(name: str, glob: Glob, never_data: re.Pattern[str]) -> bool:
    """Tell whether a file is one of `never_data`, and the pattern does not ask for it as `*.md` does for notice.md."""
    if not never_data.search(name):
        return False
    parts = ["_" if part.startswith(".") and glob.asks_for_hidden(part) else part for part in name.split("/")]
    is_asked_for = ABOUT_THE_DATA.search(name) and glob.singles_out(name)
    return bool(never_data.search("/".join([*parts[:-1], "_" if is_asked_for else parts[-1]])))


def like_the_data(passed_over: Collection[str], kept: Iterable[str]) -> list[str]:
    """Pick the names that could have been data: those of a kept file's type, and a job's unfinished output."""

    def kind(name: str) -> str:
        return "txt" if EXTENSIONS.get(extension := extension_of(name)) == "text" else extension

    if not passed_over:
        return []
    kinds = (set(map(kind, kept)) or EXTENSIONS.keys()) - {""}
    alike = (name for name in passed_over if kind(name) in kinds or "_temporary/" in name)
    return [name for name in alike if not OF_OTHER_TOOLS.search(name)]


def of_other_types(names: Iterable[str], chosen: Iterable[str]) -> list[str]:
    """Name the files beside the chosen ones that have another type. `datasets` leaves those out without a word."""
    folders, extensions = set(), set()
    for name in chosen:
        folders.add(posixpath.dirname(name))
        extensions.add(extension_of(name))
    beside = (name for name in names if posixpath.dirname(name) in folders and not NEVER_DATA.search(name))
    return sorted(name for name in beside if extension_of(name) not in extensions)


def skipped_warnings(names: Iterable[str]) -> list[str]:
    skipped = list(dict.fromkeys(names))
    note = f"Skipped {counted(len(skipped), 'file')} that did not look like data: {some_of(skipped)}."
    return [note] if skipped else []
