"""Warns of gaps among files that are numbered like `train-00002-of-00004.parquet`."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from tokenblend.errors import redact
from tokenblend.fs.filesystems import is_local
from tokenblend.sources.files import InputFile
from tokenblend.sources.listing.globs import covering, expand_braces
from tokenblend.sources.listing.patterns import Glob
from tokenblend.spec.model import Entry
from tokenblend.wording import counted, some_of

_SHARD = re.compile(r"(?<!\d)(\d{1,6})([-_]of[-_](\d{1,6}))(?!\d)")
_EMPTY_BYTES = {"gz": 20, "zst": 13, "zstd": 13, "bz2": 14, "xz": 32}
"""The size of nothing, compressed."""
_MOST_EMPTY_PARQUET_BYTES = 32 << 10
"""Such a file is all schema. Larger ones are not opened."""


def shard_warnings(files: Sequence[InputFile], entry: Entry) -> list[str]:
    """Warn of the empty shards among the files of `path` or `files`, and of the absent ones that those ask for."""
    is_on_hub = not entry.path and not (entry.hf_dataset or "/").startswith("/")
    found = {file.name if is_on_hub else file.url: file for file in files}
    if not any(map(_SHARD.search, found)) or not (patterns := entry.path or entry.files):
        return []
    patterns = patterns if entry.path or is_on_hub else [f"{entry.hf_dataset}/{one}" for one in patterns]
    patterns = [one.removeprefix("./") for pattern in patterns for one in expand_braces(pattern)]
    if entry.format == "megatron":
        patterns += [f"{one.removesuffix('.idx')}.bin" for one in patterns]
    # Whoever sets `max_shards` may well have fetched only the first few.
    patterns = [] if entry.max_shards else [one for one in patterns if one not in found]
    tests = [Glob(one).covers if is_on_hub else covering(one) for one in patterns]
    return gap_warnings(found, lambda name: any(test(name) for test in tests))


def gap_warnings(found: Mapping[str, InputFile], is_wanted: Callable[[str], bool]) -> list[str]:
    """`found` has the files by name. `is_wanted` says whether another one would have been read."""
    series: dict[tuple[str, str], dict[int, re.Match[str]]] = defaultdict(dict)
    empty = []
    for name, file in found.items():
        if match := _SHARD.search(name, name.rfind("/") + 1):
            # What follows the total may be a hash that differs from shard to shard.
            series[name[: match.start()], match[2]][int(match[1])] = match
            empty += [_shown(name)] if _is_empty(name, file.size_bytes) or _is_parquet_without_rows(file) else []
    missing = [name for shards in series.values() for name in _missing(shards, is_wanted)]
    fix = "If that is not meant, fetch or write the data again."
    return [
        f"{counted(len(names), 'shard')} {'is' if len(names) == 1 else 'are'} {state}: {some_of(names)}. {fix}"
        for state, names in (("missing", missing), ("empty", empty))
        if names
    ]


def _missing(shards: dict[int, re.Match[str]], is_wanted: Callable[[str], bool]) -> Iterator[str]:
    model = shards[min(shards)]
    start, end, total = model.string[: model.start()], model.string[model.end() :], int(model[3])
    for number in range(total in shards, total):
        if number not in shards and is_wanted((name := f"{start}{number:0{len(model[1])}}{model[2]}") + end):
            # With neither the first nor the last, nothing says whether the numbers start at 0 or at 1.
            yield _shown(name) + ("" if number else f" (or {model[3]}, if they count from 1)")


def _is_empty(name: str, size_bytes: int) -> bool:
    stem, _, extension = name.rpartition("/")[2].rpartition(".")
    with_its_name = _EMPTY_BYTES["gz"] + len(stem) + 1 if extension == "gz" else 0  # gzip's header may hold it
    return size_bytes <= _EMPTY_BYTES.get(extension, 0) or size_bytes == with_its_name


def _is_parquet_without_rows(file: InputFile) -> bool:
    """Look into a small local file. A remote one would cost a request on every run."""
    if not (file.name.endswith(".parquet") and is_local(file.url) and file.size_bytes <= _MOST_EMPTY_PARQUET_BYTES):
        return False
    import pyarrow.parquet as pq

    try:
        return not pq.read_metadata(file.url).num_rows
    except (OSError, ValueError):  # its reader says what is wrong with it
        return False


def _shown(name: str) -> str:
    return "/".join(redact(name).split("/")[-2:])
