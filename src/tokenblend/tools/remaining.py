"""What a run would still have to read of a source, and why."""

from collections.abc import Callable

from tokenblend.errors import redact
from tokenblend.fs.folder import Folder
from tokenblend.selection.catalog import is_small
from tokenblend.selection.choosing import SourceRequest
from tokenblend.selection.estimate import Estimate, estimate
from tokenblend.selection.file_memo import SourceMemo
from tokenblend.selection.filters.filter import TextFilter
from tokenblend.selection.order import (
    FileShare,
    chunks_before,
    file_shares,
    looks_like_stream,
    part_tokenized,
    smallest_sample,
    stream_order,
)
from tokenblend.selection.score_survey import known_share
from tokenblend.selection.source import ResolvedSource
from tokenblend.sources.files import InputFile
from tokenblend.store.manifest import Manifest
from tokenblend.store.records import Tokenized
from tokenblend.store.selections import read_selection

_REUSED = "cached chunks are reused"
NamesIn = Callable[[Folder], set[str]]


def file_names(folder: Folder) -> set[str]:
    return {file.name.rpartition("/")[2] for file in folder.files()}


def needed_fraction(request: SourceRequest, estimate: Callable[[ResolvedSource], Estimate] = estimate) -> float:
    """Estimate how much of the source's sample order a run reads."""
    rule = request.resolved.source.entry.validation
    return 1.0 if rule and rule.fraction else sampled_fraction(request, estimate)


def sampled_fraction(request: SourceRequest, estimate: Callable[[ResolvedSource], Estimate]) -> float:
    """Estimate how far into that order training's documents reach."""
    resolved, rule = request.resolved, request.resolved.source.entry.validation
    if request.max_tokens is None and request.max_documents is None:
        return 1.0
    whole = estimate(resolved).scaled(known_share(request)[0])
    cap = whole.tokens if request.max_tokens is None else request.max_tokens
    passed = ((rule and rule.tokens) or 0) + request.rules.used_tokens(resolved.source.name)
    tokens = min(cap, whole.within(request.max_documents)) + passed
    return min(1.0, tokens / whole.tokens) if whole.tokens else 1.0


def remaining_work(
    request: SourceRequest, tokenized: Tokenized | None, published: Manifest | None, names_in: NamesIn
) -> tuple[int, str]:
    """Count the input bytes that a run would read, and say why."""
    resolved = request.resolved
    stored = names_in(resolved.chunks)
    selection = read_selection(resolved.store.root, tokenized) if tokenized else None
    if selection and stored.issuperset(selection.consumed):
        return 0, "its documents are selected; merging is left"
    memo = resolved.load_memo()
    files = [file for listing in (resolved.listing, resolved.valid_listing) if listing for file in listing.files]
    remembered = {key for file in files for key in _chunk_bytes(memo, file)}
    usable, new_rule = _judged_chunks(request, stored, names_in)
    to_read = _unread_bytes(request, memo, usable)
    if outdated := sum(map(memo.has_outdated, files)):
        return to_read, f"{outdated:,} of {len(files):,} files changed or were touched; unchanged chunks are reused"
    if not remembered:
        return to_read, _why_never_read(request, bool(stored), published)
    if not to_read:
        return 0, "its chunks are cached; selecting and merging are left"
    if to_read > _unread_bytes(request, memo, stored):
        return to_read, f"`{new_rule}` has to look at the text; {_REUSED}"
    if to_read > _unread_bytes(request, memo, remembered):
        return to_read, "its chunks were removed from the store"
    return to_read, _why_more(request, published)


def _chunk_bytes(memo: SourceMemo, file: InputFile) -> dict[str, int]:
    """Give the input bytes of each chunk that the file is known to give."""
    return {one.key: one.input_bytes for one in memo.chunks(file) if one.key}


def _judged_chunks(request: SourceRequest, stored: set[str], names_in: NamesIn) -> tuple[set[str], str | None]:
    """Keep the chunks whose text no filter has still to look at, and name a filter that has."""
    cache, where = request.resolved.store.memos("filters"), request.filters.get("where")
    if where and not names_in(cache / where.key()):
        return set(), "where"
    judged, unfinished = stored, None
    for name, filter in request.own_filters().items():
        if isinstance(filter, TextFilter):
            answered = names_in(cache / filter.key())
            if not judged <= answered:
                judged, unfinished = judged & answered, name
    return judged, unfinished


def _unread_bytes(request: SourceRequest, memo: SourceMemo, usable: set[str]) -> int:
    def known_bytes(file: InputFile) -> int:
        chunks = _chunk_bytes(memo, file)
        if usable.issuperset(chunks):
            return memo.read_bytes(file)
        return min(file.size_bytes, sum(size for key, size in chunks.items() if key in usable))

    resolved, fraction = request.resolved, needed_fraction(request)
    files, heads_only = resolved.listing.files, resolved.sampling == "quick"
    smallest, unread, needed, known, size_bytes = smallest_sample(files), 0, 0.0, 0, 0
    for file, share in zip(files, file_shares(resolved.seed, files, heads_only), strict=True):
        if fraction < 1 and not heads_only and _is_stream(memo, file):
            unread += file.size_bytes * _is_read_through(resolved.seed, memo, file, share, fraction, usable)
        else:
            needed += file.size_bytes * part_tokenized(file, share, smallest, fraction)
            known, size_bytes = known + known_bytes(file), size_bytes + file.size_bytes
    # A sample is read in whole chunks, whose bytes are known only roughly.
    if not (known and needed < size_bytes and needed - known < size_bytes * smallest / 2):
        missing = max(0.0, needed - known) / max(size_bytes, 1)
        range_chunks = estimate(resolved).range_chunks if fraction < 1 and not heads_only else 1
        unread += round(size_bytes * _with_skipped(missing, range_chunks))
    valid_files = resolved.valid_listing.files if resolved.valid_listing else []
    return unread + sum(file.size_bytes - known_bytes(file) for file in valid_files)


def _with_skipped(fraction: float, range_chunks: float) -> float:
    """Give the part of the input that is read for an evenly spread part of its chunks: each range up to its last."""
    wanted = fraction * range_chunks
    return fraction * (range_chunks + 1) / 2 if wanted < 1 else 1 - (1 - fraction) / (2 * wanted)


def _is_stream(memo: SourceMemo, file: InputFile) -> bool:
    if layout := memo.layout(file):
        return any(read_range.segments is None for read_range in layout.read_ranges or ())
    return looks_like_stream(file) and not is_small(file)


def _is_read_through(
    seed: int, memo: SourceMemo, file: InputFile, share: FileShare, fraction: float, usable: set[str]
) -> bool:
    """Tell whether a sample of that size needs a chunk of the stream that the store lacks."""
    if share.position(0.0) > fraction:
        return False
    known = memo.of_range(file, 0)
    if known.count is None:
        return True
    wanted = stream_order(seed, file, share, known.count)[: chunks_before(share, known.count, fraction)]
    stored = {segment for segment, chunk in known.chunks.items() if not chunk.key or chunk.key in usable}
    return not stored.issuperset(wanted.tolist())


def _why_never_read(request: SourceRequest, has_chunks: bool, published: Manifest | None) -> str:
    resolved = request.resolved
    before = published and next((one for one in published.sources if one.name == resolved.source.name), None)
    if published and before:
        if published.store != redact(resolved.store.root.url) and not has_chunks:
            return f"the last version was made in another store, {published.store}"
        if published.tokenizer.key != resolved.recipe.tokenizer_key:
            return "the tokenizer changed"
        if before.options_key == resolved.reading_key:
            if not has_chunks:
                return "its chunks were removed from the store"
        else:
            return "an option or the chat template changed"
    if has_chunks:
        return f"the store has no record of these paths; {_REUSED}"
    return "the store has no chunks for this tokenizer and these options"


def _why_more(request: SourceRequest, published: Manifest | None) -> str:
    resolved, listing = request.resolved, request.resolved.listing
    before = published and next((one for one in published.sources if one.name == resolved.source.name), None)
    if published and before:
        if (before.input.files, before.input.size_bytes) != (len(listing.files), listing.size_bytes):
            return "there are new files" if before.input.files < len(listing.files) else "its files changed"
        if before.cap and (request.cap is None or request.cap > before.cap):
            return "a higher cap reaches chunks not read before"
        if (published.seed, published.sampling) != (resolved.seed, request.rules.sampling):
            return "another seed or `sampling` reaches chunks not read before"
    return "only a part of it is tokenized"
