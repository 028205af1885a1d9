"""The rows of a report's mix: each source, under its groups with their subtotals."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tokenblend.spec.checked import Spec
from tokenblend.spec.tree import Group
from tokenblend.store.manifest import Manifest, distinct_tokens, last_uses


class MixRow(NamedTuple):
    name: str
    sources: list[str]
    """Those that it adds up."""
    weight: float
    drawn: int
    """In the budget's unit."""
    tokens: int
    trainable_tokens: int
    epochs: float
    """Of a group, the most that any of its sources has."""
    depth: int = 0
    is_group: bool = False


def mix_of_blend(spec: Spec, manifest: Manifest) -> list[MixRow]:
    rows = [
        MixRow(own.name, [own.name], own.weight, own.drawn, own.counts.tokens, own.trainable_tokens, own.epochs)
        for own in manifest.sources
    ]
    return _with_groups(spec, rows)


def mix_of_run(spec: Spec, stages: Sequence[Manifest]) -> list[MixRow]:
    """Add up the stages, so that a token of several counts once. Which of them are trainable is not known."""
    target, rows = sum(stage.target or 0 for stage in stages), []
    for name, last in last_uses(stages).items():
        uses = [(source, stage.target or 0) for stage in stages for source in stage.sources if source.name == name]
        weight = sum(source.weight * budget for source, budget in uses) / target
        drawn = sum(source.drawn for source, _ in uses)
        rows.append(MixRow(name, [name], weight, drawn, last.run_distinct_tokens or 0, 0, last.epochs))
    return _with_groups(spec, rows)


def repeated_tokens(stages: Mapping[str, Manifest]) -> dict[str, int]:
    """Count each stage's prepared tokens that an earlier stage has too."""
    repeated, before, manifests = {}, 0, list(stages.values())
    for count, (name, stage) in enumerate(stages.items(), 1):
        so_far = distinct_tokens(manifests[:count])
        repeated[name], before = stage.tokens - (so_far - before), so_far
    return repeated


def _with_groups(spec: Spec, sources: list[MixRow]) -> list[MixRow]:
    """Put the rows in the order of the blend file, and end them with their total."""
    by_name = {row.name: row for row in sources}

    def rows_of(group: Group, depth: int) -> Iterator[MixRow]:
        for member in group.members:
            if not isinstance(member, Group):
                if member.name in by_name:
                    yield by_name[member.name]._replace(depth=depth)
            elif inner := [by_name[source.name] for source in member.leaves() if source.name in by_name]:
                yield _subtotal(member.name, inner, depth)
                yield from rows_of(member, depth + 1)

    rows = list(rows_of(spec.whole_tree, 0))
    return [*rows, _subtotal("", sources, 0)] if len(sources) > 1 else rows


def _subtotal(name: str, rows: list[MixRow], depth: int) -> MixRow:
    return MixRow(
        name,
        [row.name for row in rows],
        sum(row.weight for row in rows),
        sum(row.drawn for row in rows),
        sum(row.tokens for row in rows),
        sum(row.trainable_tokens for row in rows),
        max(row.epochs for row in rows),
        depth,
        is_group=True,
    )
