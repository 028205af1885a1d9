"""Finds the missing and the empty ones among files that are numbered, like `train-00002-of-00004` or `part-0002`."""

import itertools
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from xopen import xopen

from tokenblend.errors import redact
from tokenblend.sources.extensions import COMPRESSED_NAME, EXTENSIONS, extension_of
from tokenblend.sources.files import InputFile, Listing
from tokenblend.sources.listing.globs import Glob, covering, expand_braces
from tokenblend.sources.opening import open_input
from tokenblend.sources.readers.streams import DAMAGE
from tokenblend.spec.model import Entry
from tokenblend.wording import counted, some_of

_OF_TOTAL = re.compile(r"(?<!\d)(\d{1,6})[-_]of[-_](\d{1,6})(?!\d)")
_LAST_NUMBER = re.compile(r"(?<!\d)(0*\d{1,6})\D*$")
_AFTER_SHARD_WORD = re.compile(r"(?:part|shard|chunk|train)[-_.]?(0*\d{1,6})(?=[-_.]\D*\d)", re.IGNORECASE)
_OF_SPARK = re.compile(r"(?<![^/])part-(?:r-)?(\d{5,})-(?:[^/]*[-.]c\d{3}|[0-9a-f]{8}-[0-9a-f-]{27})[^/]*$")
_HASH_AFTER_TOTAL = re.compile(r"(of[-_]\d+[-_])[0-9a-f]{8,}[^/]*$")
_YEAR_OR_MONTH = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])?")
_UNIT_OR_YEAR = re.compile(r"[a-z]|[-_.](\d\d[-_.])?(19|20)\d\d(?!\d)", re.IGNORECASE)
_SHARD_WORD = re.compile(r"(part|shard|chunk|train)[-_.]?$", re.IGNORECASE)
_START_OF_DATE = re.compile(r"(?<!\d)(19|20)\d\d[-_./]([a-z]+=)?(\d\d?[-_./]([a-z]+=)?)?$")
_EMPTY_BYTES = {"gz": 20, "zst": 13, "zstd": 13, "bz2": 14, "xz": 32}
"""The size of nothing, compressed."""
_MOST_EMPTY_BYTES = {"parquet": 32 << 10, "csv": 2 << 10, "tsv": 2 << 10, "jsonl": 8}
"""Such a file is all schema, header or brackets. Larger ones are not opened."""


@dataclass(frozen=True)
class _Run:
    """Names that differ in their number."""

    names: dict[int, str]
    start: str
    digits: int
    end: str
    total: int | None

    def name(self, number: int) -> str:
        return f"{self.start}{number:0{self.digits}}{self.end}"


def check_matched_shards(listing: Listing, files: Sequence[InputFile], entry: Entry) -> None:
    """Check the files of `path` or `files`. A shard that no pattern asks for is not missing."""
    if not (patterns := entry.path or entry.files):
        return
    is_on_hub = not entry.path and not (entry.hf_dataset or "/").startswith("/")
    found = {file.name if is_on_hub else file.url: file for file in files}
    patterns = patterns if entry.path or is_on_hub else [f"{entry.hf_dataset}/{pattern}" for pattern in patterns]
    patterns = [path.removeprefix("./") for pattern in patterns for path in expand_braces(pattern)]
    if entry.format == "megatron":
        patterns += [f"{pattern.removesuffix('.idx')}.bin" for pattern in patterns]
    tests = [Glob(pattern).covers if is_on_hub else covering(pattern) for pattern in patterns if pattern not in found]
    check_shards(listing, found, lambda name: any(test(name) for test in tests), is_capped=bool(entry.max_shards))


def check_shards(
    listing: Listing, found: Mapping[str, InputFile], is_wanted: Callable[[str], bool], is_capped: bool = False
) -> None:
    """Add what is missing or empty to the listing's faults. `is_wanted` says whether a name would have been read."""
    missing: list[str] = []
    empty = _empty_of_spark(found)
    stems = set(map(_without_extension, found))  # a shard may be there in another format

    def is_missing(name: str) -> bool:
        return _without_extension(name) not in stems and is_wanted(name)

    for run in _runs(found):
        largest_bytes = max(found[name].size_bytes for name in run.names.values())
        empty += [name for name in run.names.values() if _is_empty(found[name], largest_bytes)]
        before, after = ([name for name in map(run.name, numbers) if is_missing(name)] for numbers in _absent(run))
        before, after = ([_HASH_AFTER_TOTAL.sub(r"\1*", name) for name in names] for names in (before, after))
        missing += before
        if after and not is_capped and len(after) < len(run.names):
            missing += after
        elif after and not is_capped:
            listing.warnings.append(
                f"Only the first {len(run.names):,} of {run.total:,} shards are there, up to "
                f"{_shown(run.names[max(run.names)])}."
            )
    for state, names in (("missing", dict.fromkeys(missing)), ("empty", dict.fromkeys(empty))):
        if names:
            verb = "is" if len(names) == 1 else "are"
            listing.faults.append(f"{counted(len(names), 'shard')} {verb} {state}: {some_of(map(_shown, names))}.")


def _empty_of_spark(found: Mapping[str, InputFile]) -> list[str]:
    """Spark writes no file for an empty partition but the first. So a gap is normal, and an empty file is damage."""
    parts = {name: int(match[1]) for name in found if (match := _OF_SPARK.search(name))}
    largest_bytes = max((found[name].size_bytes for name in parts), default=0)
    return [name for name, number in parts.items() if number and _is_empty(found[name], largest_bytes)]


def _numbered_before_one_ending(found: Mapping[str, InputFile]) -> list[list[re.Match[str]]]:
    """Group names like `part-0002-v1.5`, whose later numbers are all the same and so count nothing."""
    groups: dict[tuple[str, str], list[re.Match[str]]] = defaultdict(list)
    for name in found:
        base = name.rfind("/") + 1
        match = _AFTER_SHARD_WORD.search(name, base, len(COMPRESSED_NAME.sub("", name)))
        if match and not _OF_TOTAL.search(name, base) and not _OF_SPARK.search(name):
            groups[name[: match.start(1)], extension_of(name)].append(match)
    return [group for group in groups.values() if len({match.string[match.end(1) :] for match in group}) == 1]


def _runs(found: Mapping[str, InputFile]) -> Iterator[_Run]:
    groups: dict[tuple[str, str], dict[int, re.Match[str]]] = defaultdict(dict)
    for name in found:
        base = name.rfind("/") + 1
        if match := _OF_TOTAL.search(name, base):
            # What follows the total may be a hash that differs from shard to shard.
            groups[name[: match.start()], match[2]][int(match[1])] = match
        elif not _OF_SPARK.search(name) and (
            match := _LAST_NUMBER.search(name, base, len(COMPRESSED_NAME.sub("", name)))
        ):
            groups[name[: match.start()], extension_of(name)][int(match[1])] = match
    others = [{int(match[1]): match for match in group} for group in _numbered_before_one_ending(found)]
    for matches in [*groups.values(), *others]:
        first = matches[min(matches)]
        start = first.string[: first.start(1)]
        names = {number: matches[number].string for number in sorted(matches)}
        total = int(first[2]) if first.re is _OF_TOTAL else None
        run = _Run(names, start, len(first[1]), first.string[first.end(1) :], total)
        if total or _counts_shards(run):
            yield run


def _counts_shards(run: _Run) -> bool:
    """Tell a count of shards from dates, ids and offsets, in which gaps mean nothing."""
    numbers = list(run.names)
    is_dense = numbers[-1] - numbers[0] < 2 * len(numbers) or any(b == a + 1 for a, b in itertools.pairwise(numbers))
    if len(numbers) < 2 or not is_dense:
        return False
    if all(_YEAR_OR_MONTH.fullmatch(f"{number:0{run.digits}}") for number in numbers) or _UNIT_OR_YEAR.match(run.end):
        return False
    if _SHARD_WORD.search(run.start):
        return True
    may_be_documents = extension_of(run.end) == "json" or EXTENSIONS.get(extension_of(run.end)) == "text"
    starts_with_zero = run.names[numbers[0]][len(run.start)] == "0"
    return starts_with_zero and not may_be_documents and not _START_OF_DATE.search(run.start)


def _absent(run: _Run) -> tuple[list[int], list[int]]:
    """List the absent numbers before the last shard that is there, and those after it."""
    first, last = min(run.names), max(run.names)
    if run.total is None:
        return [number for number in range(first, last) if number not in run.names], []
    # Without a shard 0, the count may start at 1. Whichever it is, as many are absent.
    start = 1 if first > 0 and (first == 1 or last == run.total) else 0
    absent = [number for number in range(start, start + run.total) if number not in run.names]
    return [number for number in absent if number < last], [number for number in absent if number > last]


def _is_empty(file: InputFile, largest_bytes: int) -> bool:
    stem, _, extension = file.name.rpartition("/")[2].rpartition(".")
    with_its_name = _EMPTY_BYTES["gz"] + len(stem) + 1 if extension == "gz" else 0  # gzip's header may hold it
    if file.size_bytes <= _EMPTY_BYTES.get(extension, 0) or file.size_bytes == with_its_name:
        return True
    kind = EXTENSIONS.get(extension_of(file.name), "")
    # The Hub's files stay closed, since a finished blend reruns offline.
    if file.on_hub or file.size_bytes >= min(largest_bytes, _MOST_EMPTY_BYTES.get(kind, 0)):
        return False
    if kind != "parquet":
        return _has_no_rows(file, has_header=kind != "jsonl")
    import pyarrow.parquet as pq

    with open_input(file) as stream:
        try:
            return not pq.read_metadata(stream).num_rows
        except (OSError, ValueError):  # its reader says what is wrong with it
            return False


def _has_no_rows(file: InputFile, has_header: bool) -> bool:
    with open_input(file) as stream:
        try:
            lines = xopen(stream, "rb", threads=0).read(1 << 20).strip().splitlines()
        except (OSError, EOFError, *DAMAGE):  # its reader says what is wrong with it
            return False
    return len(lines) <= 1 if has_header else lines in ([], [b"[]"])


def _without_extension(name: str) -> str:
    return posixpath.splitext(COMPRESSED_NAME.sub("", name))[0] if extension_of(name) in EXTENSIONS else name


def _shown(name: str) -> str:
    return "/".join(redact(name).split("/")[-2:])
