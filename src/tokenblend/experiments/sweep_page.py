"""Renders a sweep's report.html, and sums up its variants' warnings."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from tokenblend.experiments.sweep_index import PAGE, Entry, SweepIndex
from tokenblend.export.formats.advice import is_withheld
from tokenblend.report.page import grouped_warnings, render
from tokenblend.spec.checked import Spec
from tokenblend.store.manifest import Manifest
from tokenblend.versions.warnings import named_warnings
from tokenblend.wording import counted

_MOST_TOLD = 4


@dataclass(frozen=True)
class _Row:
    entry: Entry
    changes: list[tuple[str, float]]
    """From the baseline's shares, the largest first."""
    epochs: dict[str, float]
    warnings: list[str]
    """Those that not every variant has. An earlier variant has neither of these two."""


def render_sweep(
    spec: Spec, index: SweepIndex, manifests: Mapping[str, Manifest], own: Mapping[str, float], warnings: list[str]
) -> str:
    trained = next((entry.weights for entry in index.variants if entry.is_baseline), own)
    baseline = {name: trained.get(name, 0.0) for name in index.variants[0].weights}
    by_variant = {name: manifest.warnings for name, manifest in manifests.items()}
    counts = Counter(warning for found in by_variant.values() for warning in set(found))

    def row(entry: Entry) -> _Row:
        changes = [(name, entry.weights[name] - share) for name, share in baseline.items()]
        sources = manifests[entry.name].sources if entry.name in manifests else []
        return _Row(
            entry,
            sorted((change for change in changes if abs(change[1]) >= 5e-4), key=lambda change: -abs(change[1])),
            {source.name: max(source.epochs, 1) for source in sources if source.weight},
            [warning for warning in by_variant.get(entry.name, []) if counts[warning] < len(manifests)],
        )

    rows = list(map(row, index.variants))
    groups = [[warning] for warning in warnings] + _worst_first(spec, index, by_variant)
    return render(
        "sweep.html.jinja",
        manifest={"name": f"Sweep of {spec.name}"},
        index=index,
        simulated=spec.blend.simulate_tokens,
        baseline=baseline,
        shares={name: [entry.weights[name] for entry in index.entries.values()] for name in baseline},
        most_epochs={name: max(row.epochs.get(name, 0) for row in rows) for name in baseline},
        rows=rows,
        earlier=list(map(row, index.earlier)),
        warnings=groups,
    )


def few_warnings(spec: Spec, index: SweepIndex, by_variant: Mapping[str, list[str]]) -> list[str]:
    """Give the worst warning of each of the worst kinds."""
    groups = _worst_first(spec, index, by_variant)
    told = [worst + (f" ({len(rest):,} more like it.)" if rest else "") for worst, *rest in groups[:_MOST_TOLD]]
    if untold := len(groups[_MOST_TOLD:]):
        told.append(f"The sweep's {PAGE} has {counted(untold, 'more kind')} of warning.")
    return told


def _worst_first(spec: Spec, index: SweepIndex, by_variant: Mapping[str, list[str]]) -> list[list[str]]:
    """Group the warnings by kind. What stops a trainer comes first, and the rest in the order that a blend has them."""
    places: dict[str, int] = {}
    for warnings in by_variant.values():
        for place, warning in enumerate(warnings):
            places[warning] = max(place, places.get(warning, 0))
    named = dict(zip(places, named_warnings(by_variant), strict=True))
    withheld = " ".join(
        {text for entry in index.variants for text in entry.trainer_arguments.values() if is_withheld(text)}
    )
    groups = [sorted(group, key=_size, reverse=True) for _, group in grouped_warnings(list(places), spec.sources)]
    groups.sort(key=lambda group: (group[0] not in withheld, max(places[warning] for warning in group)))
    return [[named[warning] for warning in group] for group in groups]


def _size(warning: str) -> list[float]:
    """Rank warnings of one kind by their figures, from the last: that is where the epochs are."""
    return [float(figure.replace(",", "")) for figure in reversed(re.findall(r"(?<!\S)\d[\d,]*(?:\.\d+)?", warning))]
