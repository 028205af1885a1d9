"""Finds what the rows of a blend's exports will cut from its conversations, before anything is merged."""

from collections.abc import Iterable, Iterator, Mapping
from fractions import Fraction

from tokenblend.errors import Damaged, DamagedChunk, DataError
from tokenblend.export.formats.format import export_format
from tokenblend.export.outputs import exports_of
from tokenblend.export.rows import MOST_LOST_SHARE, UNLIMITED, Cuts, Overlong, RowRule
from tokenblend.fs.folder import Folder
from tokenblend.fs.overlap import ahead, at_once
from tokenblend.hashing import key_of
from tokenblend.selection.recording import SelectedBlend, TokenizedSource
from tokenblend.selection.source import ResolvedSource
from tokenblend.spec.checked import Spec
from tokenblend.store.chunks import read_chunk
from tokenblend.store.records import SelectionRow, read_record, write_record
from tokenblend.store.selections import read_selection

_CUTS_VERSION = 1
"""Raise it when the same documents and rows would give other cuts."""


def overlong_in_rows(source: ResolvedSource, has_chat: bool) -> Overlong:
    """Plain text is always split. A conversation, or a prompt with its response, never is."""
    entry = source.source.entry
    if not source.recipe.has_turns(has_chat):
        return "split"
    return entry.overlong if "overlong" in entry.model_fields_set and entry.overlong != "split" else "unstated"


def cutting_rules(spec: Spec, formats: Iterable[str], source: ResolvedSource, has_chat: bool) -> dict[str, RowRule]:
    """Give the rule of each of these exports whose rows can cut a source's documents."""
    overlong = overlong_in_rows(source, has_chat)
    rules = {name: export_format(spec.blend, name).row_rule(overlong) for name in formats}
    return {name: rule for name, rule in rules.items() if rule and overlong != "split" and rule.length < UNLIMITED}


def rules_under_budget(spec: Spec, selected: SelectedBlend) -> dict[str, list[RowRule]]:
    """List for each source the rules whose cuts it has to make up for."""
    formats = exports_of(spec, selected.sources.values())
    return {
        name: list(cutting_rules(spec, formats, source.resolved, source.record.has_chat).values())
        for name, source in selected.sources.items()
        if spec.blend.target and source.record.counts.tokens
    }


def cuts_of_selection(chunks: Folder, selection_rows: Iterable[SelectionRow], rule: RowRule) -> Cuts:
    cuts = Cuts()
    with ahead(
        lambda selection_row: (selection_row, read_chunk(chunks, selection_row.key)),
        selection_rows,
        at_once(chunks.url),
    ) as read:
        for selection_row, chunk in read:
            documents = chunk.documents
            chosen = documents.where(selection_row.chosen(len(documents)))
            cuts.add(chosen.lengths, chosen.mask, rule)
    return cuts


def _record_name(rule: RowRule) -> str:
    return f"cuts-{key_of(_CUTS_VERSION, rule)}.json"


def find_cuts(source: TokenizedSource, rule: RowRule) -> Cuts | None:
    return read_record(source.resolved.store.root / source.record.name, _record_name(rule), Cuts)


def _count_cuts(source: TokenizedSource, rule: RowRule) -> Cuts:
    """The count lies beside the selection, so that it outlives the chunks."""
    root, record = source.resolved.store.root, source.record
    if (selection := read_selection(root, record)) is None:
        raise DamagedChunk(f"The selection in {root.path(record.name)} is missing or damaged.")
    cuts = cuts_of_selection(root / record.chunks, selection.train, rule)
    write_record(root / record.name, _record_name(rule), cuts)
    return cuts


def kept_share(source: TokenizedSource, rules: Iterable[RowRule]) -> Fraction:
    """Give the least share of a source that an export's rows keep, in its cap's unit. It is 1 if one will refuse it."""
    shares = [Fraction(1)]
    for rule in rules:
        cuts = find_cuts(source, rule) or _count_cuts(source, rule)
        if cuts.stops_run(rule):
            return Fraction(1)
        shares.append(cuts.kept_share(source.request.unit))
    return min(shares)


def too_much_cut(source: TokenizedSource, whose_rows: str, rule: RowRule) -> str | None:
    """Say so if the rows lose more of a source than a run accepts. Without its chunks, only an export can tell."""
    try:
        cuts = find_cuts(source, rule) or _count_cuts(source, rule)
    except Damaged:
        return None
    return cuts.refusal(whose_rows, rule) if cuts.stops_run(rule) else None


def refuse_cuts(spec: Spec, sources: Mapping[str, TokenizedSource]) -> None:
    """Stop now if an export would, for what its rows cut."""
    formats = exports_of(spec, sources.values())
    refusals = [
        f"{name}: {refusal}"
        for name, source in sources.items()
        for format, rule in cutting_rules(spec, formats, source.resolved, source.record.has_chat).items()
        if (refusal := too_much_cut(source, format, rule))
    ]
    if refusals:
        raise DataError("\n".join(refusals))


def describe_cuts(format: str, rule: RowRule, cuts: Cuts) -> Iterator[str]:
    """Say what a run would make of cuts like these, which were counted in a sample."""
    if cuts.stops_run(rule):
        yield f"the run may fail: {cuts.refusal(format, rule)}"
    elif rule.overlong == "unstated" and cuts.kept_tokens < cuts.tokens:
        yield (
            f"the {format} rows of {rule.length:,} tokens would cut its longest conversations, and with them "
            f"{cuts.lost_share:.1%} of its trainable tokens. A run stops above {MOST_LOST_SHARE:.0%}."
        )


def too_many_epochs_after_cuts(format: str, epochs: float, limit: float) -> str:
    return (
        f"what the {format} rows keep of it would be seen {epochs:.3g} times, over `max_epochs` of {limit:g}. Make the "
        "rows longer, lower its weight, or add data."
    )
