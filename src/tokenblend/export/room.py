"""Checks for free disk before each step that writes much. What cannot fit is refused; an estimate only warns."""

import contextlib
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence

from tokenblend.errors import DataError, explaining
from tokenblend.export.formats.format import Size
from tokenblend.export.job import export_job
from tokenblend.export.merge import MergedSource, bytes_per_token, merged_key
from tokenblend.export.outputs import exports_of
from tokenblend.export.shares import source_records
from tokenblend.fs.folder import Folder
from tokenblend.fs.space import free_bytes, held_bytes, on_one_disk, refusal, require_room, shortage
from tokenblend.run.context import Context
from tokenblend.selection.blend import ResolvedBlend
from tokenblend.selection.recording import SelectedBlend
from tokenblend.spec.checked import Spec
from tokenblend.store.gathered import ROW
from tokenblend.store.layout import MANIFEST, SWEEP, merged_name
from tokenblend.store.records import Counts, EntryLink
from tokenblend.wording import some_of

_STORE_FIX = "free space (`tokenblend gc` can help), or put --store on a larger disk or on object storage."
_INDEX_BYTES_PER_DOCUMENT = 20
_log = logging.getLogger(__name__)


def _total(sizes: Iterable[Size]) -> Size:
    return Size(*map(sum, zip(*sizes, strict=True)))


def _less(size: Size, stored_bytes: int) -> Size:
    return Size(max(0, size.least - stored_bytes), max(0, size.usual - stored_bytes))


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


def _check_exports(context: Context, exports: Mapping[str, Size]) -> Iterator[str]:
    """`exports` are by their entries' names."""
    store, output, whole = context.store.root, Folder(context.spec.blend.output_dir), _total(exports.values())
    formats = some_of(dict.fromkeys(name.removeprefix("exports/").rpartition("-")[0] for name in exports))
    what = f"The exports ({formats})" if not context.spec.sweep else f"The variants' exports ({formats})"
    fewer = f"Lower `{context.spec.blend.unit.key}`" + (" or the number of variants" if context.spec.sweep else "")
    if _may_fill(store, whole.usual):
        left = _total(_less(size, held_bytes(store / name)) for name, size in exports.items())
        yield from _check(store, what, left, f"{fewer}, {_STORE_FIX}")
    if _may_fill(output, whole.usual) and not on_one_disk(store, output):  # else they are hard links
        held_there = held_bytes(output / (SWEEP if context.spec.sweep else "versions"))
        fix = f"{fewer}, free space, or put --output-dir on the disk of the store, where exports are only linked."
        yield from _check(output, what, _less(whole, held_there), fix)


@explaining()
def check_room_to_merge(context: Context, selected: SelectedBlend) -> None:
    root, needed = context.store.root, {}
    for source in selected.sources.values():
        record, counts = source.record, source.record.counts
        width = sum(bytes_per_token(source).values())
        size_bytes = (counts.tokens + counts.valid_tokens) * width + counts.documents * _INDEX_BYTES_PER_DOCUMENT
        needed[merged_key(source)] = record.name, size_bytes  # merges of the same tokens are hard links
    if not _may_fill(root, sum(size_bytes for _, size_bytes in needed.values())):
        return
    left = 0
    for key, (name, size_bytes) in needed.items():
        twin = context.store.memo("merges", key, EntryLink).read()
        entries = [merged_name(name, key), *([twin.name] if twin else [])]
        left += max(0, size_bytes - max(held_bytes(root / entry) for entry in entries))
    require_room(
        root,
        "The merged files",
        left,
        f"The tokenized chunks are kept. Lower `{context.spec.blend.unit.key}`, {_STORE_FIX}",
    )


@explaining()
def check_room_for_records(context: Context, entries: Mapping[str, Counts]) -> None:
    """`entries` are the gathered sources, by their names in the store."""
    root = context.store.root
    sizes = {name: _records_size(counts) for name, counts in entries.items()}
    if _may_fill(root, _total(sizes.values()).usual):
        unfinished = (name for name in sizes if (root / name).size_bytes(MANIFEST) is None)
        left = _total(_less(sizes[name], held_bytes(root / name)) for name in unfinished)
        for warning in _check(root, "The records", left, f"Lower `{context.spec.blend.unit.key}`, {_STORE_FIX}"):
            _log.warning("%s", warning)


def _records_size(counts: Counts) -> Size:
    """A token stands for a byte of text or more, and for about four in English."""
    tokens = counts.tokens + counts.valid_tokens
    return Size(tokens, 4 * tokens + counts.documents * ROW.itemsize)


def predictions_size(tokens: int, top_k: int) -> Size:
    """A larger vocabulary takes a little more than the usual, which is GPT-2's."""
    return Size(1.5 * top_k * tokens, (2.4 * top_k + 8) * tokens)


@explaining()
def check_room_for_predictions(context: Context, size: Size, cache: str | None = None) -> None:
    """With a `cache`, whatever that holds is taken to be part of `size`."""
    root = context.store.root
    if _may_fill(root, size.usual):
        left = _less(size, held_bytes(root / cache) if cache else 0)
        for warning in _check(
            root, "The teacher's predictions", left, f"Lower `{context.spec.blend.unit.key}` or `top_k`, {_STORE_FIX}"
        ):
            _log.warning("%s", warning)


@explaining()
def check_room_to_export(
    context: Context, blends: Sequence[tuple[Spec, ResolvedBlend, Mapping[str, MergedSource]]]
) -> None:
    """`blends` are the run's own, or its stages or variants."""
    exports = {}
    for spec, blend, merged in blends:
        for format in exports_of(spec, (source.tokenized for source in merged.values())):
            with contextlib.suppress(DataError):  # the export's own step reports it
                job = export_job(context.within(spec), blend, merged, format)
                records = source_records(spec, blend, merged)
                sizes = (job.format.size(job.vocabulary, record) for record in records if record.counts.tokens)
                exports[job.name] = _total(sizes)
    for warning in _check_exports(context, exports):
        _log.warning("%s", warning)
