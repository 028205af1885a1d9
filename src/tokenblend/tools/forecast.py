"""How many training tokens a source has, and whether a run would refuse it, found without storing a chunk."""

import math
import tempfile
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from fractions import Fraction
from typing import Any

import msgspec
import numpy as np

from tokenblend.documents.findings import too_many_bad_bytes, too_many_bad_records
from tokenblend.errors import DataError
from tokenblend.executors.workers import Workers
from tokenblend.export.outputs import exports_for
from tokenblend.export.row_cuts import cuts_of_selection, cutting_rules
from tokenblend.export.rows import Cuts, RowRule
from tokenblend.fs.folder import Folder
from tokenblend.hashing import key_of
from tokenblend.limits import LIMITS
from tokenblend.run.context import Context
from tokenblend.selection.choosing import SourceRequest, choose_documents
from tokenblend.selection.estimate import Estimate, Sampled, estimate, held_out_tokens
from tokenblend.selection.filter_check import describe_values
from tokenblend.selection.filters.table import keys_that_dropped
from tokenblend.selection.order import expected_chunks
from tokenblend.selection.recording import describe_selection
from tokenblend.selection.score_survey import known_share
from tokenblend.selection.source import ResolvedSource
from tokenblend.selection.validation import too_much_validation
from tokenblend.spec.values import Unit
from tokenblend.store.layout import Store
from tokenblend.store.records import Tokenized

_USUAL_MARGIN = 0.1
_NOTABLE_MARGIN = 0.25


class Forecast(msgspec.Struct):
    tokens: int
    documents: int
    margin: float = 0.0
    """The fraction by which `tokens` may be off. It is 0 for a count."""
    warnings: list[str] = []
    cuts: list[tuple[str, RowRule, Cuts]] = []
    """For each export whose rows can cut its conversations: what they cut, of all or of a sample."""
    masked: bool = False

    def kept_share(self, unit: Unit) -> Fraction:
        shares = (cuts.kept_share(unit) for _, _, cuts in self.cuts if cuts.kept_tokens)
        return min(shares, default=Fraction(1))


def _rules(context: Context, source: ResolvedSource, has_chat: bool) -> dict[str, RowRule]:
    """Give the rules of every export that the blend may get."""
    return cutting_rules(context.spec, exports_for(context.spec, [source], is_all_masked=True), source, has_chat)


def forecast(context: Context, request: SourceRequest, tokenized: Tokenized | None) -> Forecast:
    """Count or estimate a source's training tokens without its cap. Raises the DataError that a run would."""
    resolved, entry = request.resolved, request.resolved.source.entry
    is_counted = tokenized and (tokenized.exhausted or tokenized.counts.documents == entry.max_samples)
    if tokenized and is_counted and not _rules(context, resolved, tokenized.has_chat):
        return Forecast(tokenized.counts.tokens, tokenized.counts.documents, masked=tokenized.masked)
    files = [file for listing in (resolved.listing, resolved.valid_listing) if listing for file in listing.files]
    if sum(map(expected_chunks, files)) <= LIMITS.rehearsed_chunks and not request.score_filters:
        return _rehearse(context, request)
    request.refuse_filters_without_text()
    share, is_measured = known_share(request)
    whole = estimate(resolved).scaled(share)
    found = _from_estimate(resolved, whole, request.rules.used_tokens(resolved.source.name))
    if not is_measured and not is_counted:
        found.margin = 1 / share
        found.warnings.append(
            f"{resolved.source.name}: `plan` scores nothing, so it takes {share:.0%} of the tokens to pass the filters "
            "that read scores. `tokenblend inspect` scores a few documents."
        )
    found.cuts, found.masked = _cuts_in_sample(context, resolved, whole.sampled)
    if tokenized:  # a run has passed the checks below
        found.tokens = tokenized.counts.tokens if is_counted else max(found.tokens, tokenized.counts.tokens)
        found.documents = tokenized.counts.documents if is_counted else max(found.documents, tokenized.counts.documents)
        return found
    samples = [whole.sampled]
    if resolved.valid_listing:
        samples.append(estimate(replace(resolved, listing=resolved.valid_listing, valid_listing=None)).sampled)
    found.warnings += _check_bad_records(resolved, samples)
    found.warnings += _check_tokens(resolved, whole) or _check_validation(resolved, whole)
    return found


def _cuts_in_sample(
    context: Context, source: ResolvedSource, sample: Sampled
) -> tuple[list[tuple[str, RowRule, Cuts]], bool]:
    """Count the cuts in an estimate's sample, and tell whether it has a loss mask."""
    lengths = np.frombuffer(sample.packed_lengths, "<u4").astype(np.int64)
    mask = np.unpackbits(np.frombuffer(sample.packed_mask, np.uint8), count=int(lengths.sum()))
    found = [(format, rule, Cuts()) for format, rule in _rules(context, source, sample.has_chat).items()]
    for _, rule, cuts in found:
        cuts.add(lengths, mask, rule)
    return found, not mask.all()


class InThisThread:
    """A backend for a few chunks, which are not worth starting a process for."""

    count = 1

    def submit(self, function: Callable[..., Any], *arguments: Any, preload: object = None) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_result(function(*arguments))
        return future

    def is_loss(self, error: BaseException) -> bool:
        return False

    def close(self) -> None:
        pass


def _rehearse(context: Context, request: SourceRequest) -> Forecast:
    """Choose a small source's documents just as a run does, in a scratch store."""
    uncapped = msgspec.structs.replace(request, cap=None, unit=Unit.TOKENS)
    rules = _rules(context, request.resolved, has_chat=True)
    memo = context.store.memo("estimates", f"rehearsed-{key_of(uncapped.key(), rules)}", Forecast)
    return memo.read_or_make(lambda: _count(context, uncapped))


def _count(context: Context, request: SourceRequest) -> Forecast:
    with tempfile.TemporaryDirectory(prefix="tokenblend-plan-") as folder:
        scratch = Store(Folder(folder))
        context = replace(context, store=scratch, workers=Workers(InThisThread))
        request = msgspec.structs.replace(request, resolved=replace(request.resolved, store=scratch))
        record, selection = describe_selection(request, *choose_documents(context, request, force=False))
        cuts = [
            (format, rule, cuts_of_selection(scratch.root / record.chunks, selection.train, rule))
            for format, rule in _rules(context, request.resolved, record.has_chat).items()
        ]
    return Forecast(record.counts.tokens, record.counts.documents, cuts=cuts, masked=record.masked)


def _from_estimate(resolved: ResolvedSource, whole: Estimate, used_tokens: int) -> Forecast:
    name, entry = resolved.source.name, resolved.source.entry
    left = whole.tokens - held_out_tokens(resolved, whole) - used_tokens
    found = Forecast(max(0, left), whole.in_unit(max(0, left), Unit.DOCUMENTS), _USUAL_MARGIN)
    limited = whole.within(entry.max_samples)
    if entry.max_samples and limited < found.tokens:
        # Two standard errors: of the documents that the run will draw, and of those that the estimate drew.
        chance = 2 * whole.sampled.length_variation * math.sqrt(1 / entry.max_samples + 1 / whole.sampled.kept)
        found.tokens, found.documents, found.margin = limited, entry.max_samples, found.margin + chance
        if chance > _NOTABLE_MARGIN:
            found.warnings.append(
                f"{name}: its documents differ so much in length that the {entry.max_samples:,} of `max_samples` may "
                f"hold {chance:.0%} more or fewer tokens than estimated."
            )
    return found


def _check_bad_records(resolved: ResolvedSource, samples: list[Sampled]) -> list[str]:
    tolerance = resolved.source.entry.max_bad_fraction
    bad = sum(sample.dropped.get("bad", 0) for sample in samples)
    records = sum(sample.records for sample in samples)
    first = [(line.place(line.file), line.reason) for sample in samples for line in sample.bad][:3]
    # A sample holds a few more than its share by chance.
    is_certain = bad == records or bad - 2 * math.sqrt(bad) > tolerance * records
    bad_bytes, read_bytes = sum(sample.bad_bytes for sample in samples), sum(sample.read_bytes for sample in samples)
    too_large = too_many_bad_bytes(bad_bytes, read_bytes, tolerance)
    if too_large and not is_certain:
        places = "".join(f"\n  {place}: {reason}" for place, reason in first)
        return _foreseen(resolved, too_large + places, all(sample.is_everywhere for sample in samples))
    if bad <= tolerance * records:
        return []
    problem = too_many_bad_records(bad, f"a sample of {records:,}", tolerance, first, resolved.recipe.content_field)
    return _foreseen(resolved, problem, is_certain)


def _check_tokens(resolved: ResolvedSource, whole: Estimate) -> list[str]:
    if whole.tokens:
        return []
    sample, dropped = whole.sampled, Counter(whole.sampled.dropped)
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in dropped.items()) or "none"
    filters = keys_that_dropped(dropped)
    fix = f"`{filters[-1]}`" if filters else "the input"
    if dropped["no_trainable_tokens"]:
        fix = "the roles"
    problem = (
        f"A sample of the source has no tokens to train on ({sample.records:,} records; dropped: {reasons}). "
        f"Check {fix}, or set `weight: 0`."
    )
    problem = "\n  ".join([problem, *describe_values(resolved, dropped)])
    # A filter may be after rare documents, which a sample can miss.
    nothing_matches = sample.is_everywhere and dropped["filtered"] == sample.records
    return _foreseen(resolved, problem, nothing_matches or not filters)


def _check_validation(resolved: ResolvedSource, whole: Estimate) -> list[str]:
    rule = resolved.source.entry.validation
    if not rule or resolved.valid_listing:
        return []
    asked = max((rule.tokens or 0) / whole.tokens, (rule.documents or 0) / max(whole.sampled.documents, 1))
    is_counted = whole.sampled.is_everywhere and whole.sampled.kept == whole.sampled.documents
    margin = 0 if is_counted else _USUAL_MARGIN
    if asked <= 0.5 * (1 - margin):
        return []
    problem = too_much_validation(whole.tokens, whole.sampled.documents, is_estimate=True)
    return _foreseen(resolved, problem, is_certain=asked > 0.5 * (1 + margin))


def _foreseen(resolved: ResolvedSource, problem: str, is_certain: bool) -> list[str]:
    """Raise a problem that the sample proves. Give any other as a warning."""
    if is_certain:
        raise DataError(problem)
    return [f"{resolved.source.name}: the run may fail. {problem}"]
