"""Checks for free disk before each kind of large write. What cannot fit is refused; an estimate only warns."""

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tokenblend.errors import DataError, TokenblendError, explaining
from tokenblend.export.formats.format import export_options
from tokenblend.export.job import export_job
from tokenblend.export.outputs import exports_of
from tokenblend.export.shares import source_records
from tokenblend.export.sizes import Size, size_of_source, size_of_tokens, total
from tokenblend.flows.result import Outcome
from tokenblend.fs.folder import Folder
from tokenblend.fs.space import free_bytes, held_bytes, on_one_disk, refusal, require_room, shortage
from tokenblend.run.context import Context
from tokenblend.selection.blend import ResolvedBlend
from tokenblend.selection.estimate import estimate
from tokenblend.selection.recording import SelectedBlend
from tokenblend.selection.source import ResolvedSource
from tokenblend.steps.merge import merged_key
from tokenblend.steps.tokenize import find_tokenized
from tokenblend.store.layout import SWEEP, export_name, merged_name
from tokenblend.store.records import EntryLink, read_record
from tokenblend.wording import some_of

_STORE_FIX = "free space (`tokenblend gc` can help), or put --store on a larger disk or on object storage."
_INDEX_BYTES_PER_DOCUMENT = 20
_log = logging.getLogger(__name__)


def _check(folder: Folder, what: str, size: Size, fix: str) -> Iterator[str]:
    """Raise if the least does not fit, and yield a warning if the usual size does not."""
    if (free := free_bytes(folder)) is None:
        return
    if size.least > free:
        raise refusal(folder, what, size.usual, free, fix)
    if size.usual > free:
        yield f"By an estimate, the disk may fill up. {shortage(folder, what, size.usual, free)} {fix}"


def _may_fill(folder: Folder, size_bytes: float) -> bool:
    """Tell whether a closer look is worth its listings."""
    return (free := free_bytes(folder)) is not None and size_bytes > free


def _stored_bytes(store: Folder, name: str) -> int:
    """Count the bytes of an export's entry or, for a name that lacks its key, of all entries of that format."""
    parent, _, start = name.partition("/")
    return held_bytes(store / parent, start) if name.endswith("-") else held_bytes(store / name)


def _check_exports(context: Context, exports: Mapping[str, Size], beside_bytes: float = 0) -> Iterator[str]:
    """`exports` are by their entries' names. `beside_bytes` is what else the store will have to take."""
    store, output, whole = context.store.root, Folder(context.spec.blend.output_dir), total(exports.values())
    formats = some_of(dict.fromkeys(name.removeprefix("exports/").rpartition("-")[0] for name in exports))
    what = f"The exports ({formats})" if not context.spec.sweep else f"The variants' exports ({formats})"
    fewer = "Lower `target_tokens`" + (" or the number of variants" if context.spec.sweep else "")
    if _may_fill(store, whole.usual + beside_bytes):
        left = total(size.less(_stored_bytes(store, name)) for name, size in exports.items())
        yield from _check(store, what, left, f"{fewer}, {_STORE_FIX}")
        if beside_bytes and not _may_fill(store, left.usual):
            what_else = "The tokens that the store lacks" + (", with the exports," if left.usual else "")
            yield from _check(store, what_else, Size(0, left.usual + beside_bytes), f"{fewer}, {_STORE_FIX}")
    if _may_fill(output, whole.usual) and not on_one_disk(store, output):  # else they are hard links
        held_there = held_bytes(output / (SWEEP if context.spec.sweep else "versions"))
        fix = f"{fewer}, free space, or put --output-dir on the disk of the store, where exports are only linked."
        yield from _check(output, what, whole.less(held_there), fix)


def token_bytes(source: ResolvedSource) -> int:
    return np.dtype(source.recipe.dtype).itemsize


def foresee_room(context: Context, blend: ResolvedBlend, store_bytes: float, drawn_tokens: int) -> list[str]:
    """Check a run before it starts, given estimates of its chunks and merges, and of the tokens in a pass.

    Under a budget the size of most exports is certain. Their names are not, so any stored one may be the same.
    """
    spec, vocabulary_size, exports = context.spec, blend.pinned.tokenizer.highest_id + 1, {}
    # Stages or variants that come out alike share one export.
    certain = max(one.blend.target_tokens or 0 for one in spec.stages.values() or [spec])
    expected = (spec.blend.target_tokens or drawn_tokens) * (spec.sweep.variants if spec.sweep else 1)
    for format in spec.blend.outputs.exports if len(context.wanted) == len(spec.sources) else []:
        options = export_options(spec.blend, format)
        least, usual = (size_of_tokens(options, vocabulary_size, tokens) for tokens in (certain, expected))
        exports[export_name(format, "")] = Size(least.least, usual.usual)
    return list(_check_exports(context, exports, store_bytes))


@explaining()
def check_room_to_start(context: Context, blend: ResolvedBlend) -> None:
    sources = {name: one for name in context.wanted if isinstance(one := blend.sources[name], ResolvedSource)}
    # A byte of input seldom gives more than a token. Each token is stored twice: in a chunk, and merged.
    most = {name: min(blend.caps.get(name, one.size_bytes), one.size_bytes) for name, one in sources.items()}
    tokens, store_bytes = 0, 0
    if _may_fill(context.store.root, sum(2 * most[name] * token_bytes(one) for name, one in sources.items())):
        for name, source in sources.items():
            with contextlib.suppress(TokenblendError, OSError):  # the source's own step reports it
                tokens += (new := _tokens_to_make(blend, name))
                store_bytes += 2 * new * token_bytes(source)
    for warning in foresee_room(context, blend, store_bytes, tokens):
        _log.warning("%s", warning)


def _tokens_to_make(blend: ResolvedBlend, name: str) -> int:
    if find_tokenized(blend.request(name)):
        return 0
    whole, memo = estimate(source := blend.source(name)), source.load_memo()
    wanted = min(whole.within(source.source.entry.max_samples), blend.caps.get(name, whole.tokens))
    read = sum(map(memo.read_bytes, source.listing.files)) / max(source.listing.size_bytes, 1)
    return max(0, wanted - round(read * whole.tokens))


@explaining()
def check_room_to_merge(context: Context, selected: SelectedBlend) -> None:
    root, needed = context.store.root, {}
    for source in selected.sources.values():
        record, counts = source.record, source.record.counts
        width = np.dtype(record.dtype).itemsize + record.masked
        size_bytes = (counts.tokens + counts.valid_tokens) * width + counts.documents * _INDEX_BYTES_PER_DOCUMENT
        needed[merged_key(source)] = record.name, size_bytes  # merges of the same tokens are hard links
    if not _may_fill(root, sum(size_bytes for _, size_bytes in needed.values())):
        return
    left = 0
    for key, (name, size_bytes) in needed.items():
        twin = read_record(context.store.memos("merges"), key, EntryLink)
        entries = [merged_name(name, key), *([twin.name] if twin else [])]
        left += max(0, size_bytes - max(held_bytes(root / entry) for entry in entries))
    require_room(root, "The merged files", left, f"The tokenized chunks are kept. Lower `target_tokens`, {_STORE_FIX}")


@explaining()
def check_room_to_export(context: Context, blends: Sequence[Outcome]) -> None:
    exports = {}
    for one in blends:
        assert one.blend
        for format in exports_of(one.spec, {name: source.tokenized.record for name, source in one.merged.items()}):
            with contextlib.suppress(DataError):  # the export's own step reports it
                job = export_job(context.within(one.spec), one.blend, one.merged, format)
                records = source_records(one.spec, one.blend, one.merged)
                exports[job.name] = total(size_of_source(job.options, job.vocabulary.size, each) for each in records)
    for warning in _check_exports(context, exports):
        _log.warning("%s", warning)
