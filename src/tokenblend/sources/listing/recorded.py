"""Records a listing for a version, and finds its files again, also where they have been touched, moved or appended to.

A file is told by its place, name and size. Whether it still has its content shows when the tokens are compared.
"""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import msgspec

from tokenblend.errors import DataError, TransientError, redact
from tokenblend.sources.extensions import EXTENSIONS, extension_of
from tokenblend.sources.files import InputFile, Listing, read_bytes_between
from tokenblend.sources.listing.globs import expand_braces
from tokenblend.sources.listing.source import find_at, list_source
from tokenblend.sources.opening import open_input
from tokenblend.sources.readers.detect import compression_of
from tokenblend.spec.model import Entry
from tokenblend.store.inputs import FileList, PackedList, RecordedFile, pack_list
from tokenblend.store.layout import Store
from tokenblend.wording import counted, legible, some_of

_MOST_NAMED = 20
AnyFile = InputFile | RecordedFile
Likeness = Callable[[AnyFile], Hashable]


def places_of(entry: Entry) -> list[str]:
    """List the paths under which an entry's files lie. A dataset on the Hub has none."""
    places = list(entry.path or [])
    if not places and entry.hf_dataset and entry.hf_dataset.startswith("/"):
        places.append(entry.hf_dataset)
    if entry.validation and entry.validation.path:
        places += entry.validation.path
    return places


def record_listing(listing: Listing) -> PackedList:
    return pack_list(listing.commit, lambda: map(_recorded, listing.files))


def _recorded(file: InputFile) -> RecordedFile:
    streamed = file.options if file.options.get("streamed") else None  # any other options may hold credentials
    companions = tuple(map(_recorded, file.companions))
    return RecordedFile(
        redact(file.url), file.name, file.size_bytes, file.stamp, companions, file.continues_a_shard, streamed
    )


def _is_pinned(file: RecordedFile) -> bool:
    return file.url.startswith("hub://") or bool(file.streamed and file.streamed["commit"])


def _url(file: AnyFile) -> str:
    return redact(file.url)


def _name(file: AnyFile) -> str:
    return re.sub(r"^#\d+/", "", file.name)  # a listing numbers the names that it has twice


def _modified(file: AnyFile) -> str:
    """Give the part of a stamp that `mv` and `cp -p` keep: the mtime, or an ETag."""
    return "".join(file.stamp.split(":")[1:2])


def kept_by_a_move(file: AnyFile) -> Hashable:
    return file.size_bytes, _modified(file)


def _base_name(file: AnyFile) -> str:
    return file.name.rpartition("/")[2]


def _size(file: AnyFile) -> int:
    return file.size_bytes


# What a file of the right size must share with the recorded one to be taken for it, from the surest sign down.
_SURE: tuple[Likeness, ...] = (_url, _name)
_LIKELY: tuple[Likeness, ...] = (_modified, _base_name, _size)


def _identity(file: RecordedFile) -> tuple[str, str]:
    return file.url, file.name if "***" in file.url else ""  # two URLs may differ only in what is hidden


@dataclass
class _Search:
    missing: list[RecordedFile]
    found: dict[tuple[str, str], InputFile] = field(default_factory=dict)
    unclaimed: dict[str, InputFile] = field(default_factory=dict)
    _seen: set[str] = field(default_factory=set)

    def offer(self, files: Iterable[InputFile]) -> None:
        self.unclaimed |= {file.url: file for file in files if file.stamp and file.url not in self._seen}
        self._seen |= self.unclaimed.keys()
        for likeness in _SURE:
            self.match(self.missing, likeness)

    def match(self, wanted: list[RecordedFile], likeness: Likeness) -> None:
        alike: dict[Hashable, deque[InputFile]] = defaultdict(deque)
        for file in self.unclaimed.values() if wanted else ():
            alike[file.size_bytes, likeness(file)].append(file)
        for recorded in wanted:
            if queue := alike.get((recorded.size_bytes, likeness(recorded))):
                self.found[_identity(recorded)] = self.unclaimed.pop(queue.popleft().url)
        self.missing = [file for file in self.missing if _identity(file) not in self.found]

    def resized(self) -> dict[tuple[str, str], InputFile]:
        """Find the missing files that are in their place with another size."""
        there = [{likeness(file): file for file in self.unclaimed.values()} for likeness in _SURE]
        return {
            _identity(file): known[likeness(file)]
            for likeness, known in reversed(list(zip(_SURE, there, strict=True)))
            for file in self.missing
            if likeness(file) in known
        }

    def take_grown(self, resized: dict[tuple[str, str], InputFile]) -> None:
        """Take the start of each file that seems to have been appended to."""
        for file in self.missing:
            now = resized.get(_identity(file))
            if now and now.url in self.unclaimed and _may_continue(now, file.size_bytes):
                del self.unclaimed[now.url]
                self.found[_identity(file)] = msgspec.structs.replace(now, size_bytes=file.size_bytes, has_grown=True)
        self.missing = [file for file in self.missing if _identity(file) not in self.found]


def _may_continue(file: InputFile, old_bytes: int) -> bool:
    """Tell whether a file is longer now, and its old end is still the end of a record or of a compressed frame."""
    kind = EXTENSIONS.get(extension_of(file.name))
    is_binary = kind in ("parquet", "arrow") or extension_of(file.name) in ("bin", "idx")
    if file.size_bytes <= old_bytes or is_binary or file.options.get("streamed"):
        return False
    with open_input(file) as stream:
        head = read_bytes_between(stream, 0, 16)
        before, after = read_bytes_between(stream, max(old_bytes - 4, 0), old_bytes), stream.read(16)
    if compression := compression_of(head):
        return compression_of(after) == compression
    last = before.rstrip(b"\0")[-1:]  # UTF-16 and UTF-32 pad it
    return kind == "text" or last in (b"", b"\n", b"\r", b"}") or after.startswith((b"\n", b"\r"))


def find_again(
    lists: Sequence[FileList], places: Sequence[str], entry: Entry, store: Store
) -> tuple[list[Listing], list[str]]:
    """Make the listings of a source as they were, or name what is gone or changed. Also gives the places it needed."""
    recorded = {
        _identity(named): named for files in lists for file in files.files for named in (file, *file.companions)
    }
    search, needed, failures = _Search([file for file in recorded.values() if not _is_pinned(file)]), [], []
    if any(file.streamed for file in search.missing):
        search.offer(file for listing in list_source(entry, store, []) if listing for file in listing.files)
    for place in dict.fromkeys(places):
        if search.missing and "***" not in place:
            needed.append(place)
            try:
                search.offer(file for path in expand_braces(place) for file in find_at(path, entry))
            except TransientError:
                raise
            except DataError as error:
                failures.append(str(error))
    resized = search.resized() if search.missing else {}
    search.take_grown(resized)
    for likeness in _LIKELY:
        search.match([file for file in search.missing if _identity(file) not in resized], likeness)
    if search.missing:
        raise DataError("\n  ".join([*_describe_missing(search.missing, resized), *failures]))
    listings = [
        Listing([_as_listed(file, search.found) for file in file_list.files], file_list.commit) for file_list in lists
    ]
    moved = [f"{legible(url)} as {file.shown}" for (url, _), file in search.found.items() if _url(file) != url]
    if moved:
        listings[0].warnings.append(f"Found {counted(len(moved), 'file')} elsewhere: {some_of(moved, 2)}.")
    return listings, needed


def _as_listed(file: RecordedFile, found: dict[tuple[str, str], InputFile]) -> InputFile:
    """Describe the file where it is now, under the name that it had: the name seeds the sample."""
    now = found.get(_identity(file)) or InputFile(file.url, file.name, file.size_bytes, file.stamp, file.streamed or {})
    companions = tuple(_as_listed(companion, found) for companion in file.companions)
    return msgspec.structs.replace(now, name=file.name, companions=companions, continues_a_shard=file.continues_a_shard)


def _describe_missing(missing: list[RecordedFile], resized: dict[tuple[str, str], InputFile]) -> Iterator[str]:
    yield f"The version cannot be made again without {counted(len(missing), 'file')} that it was made from:"
    for file in missing[:_MOST_NAMED]:
        if now := resized.get(_identity(file)):
            yield f"{now.shown} has changed: it had {file.size_bytes:,} bytes, and has {now.size_bytes:,}."
        elif "***" in file.url:
            yield f"{file.url} needs its password or signature, which a version does not record."
        else:
            yield f"{legible(file.url)} is gone."
    if len(missing) > _MOST_NAMED:
        yield f"And {len(missing) - _MOST_NAMED:,} more."
    yield (
        "Restore them. If they lie elsewhere or need credentials, also name a blend file that says so: "
        "`tokenblend run BLEND --locked DIR`."
    )
