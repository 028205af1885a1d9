"""Renders a sweep's report.html."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from tokenblend.experiments.sweep_index import Entry, SweepIndex
from tokenblend.report.page import render
from tokenblend.spec.checked import Spec
from tokenblend.store.manifest import Manifest
from tokenblend.versions.warnings import Concern, folded_warnings


@dataclass(frozen=True)
class _Row:
    entry: Entry
    changes: list[tuple[str, float]]
    """From the baseline's shares, the largest first."""
    epochs: dict[str, float]
    warnings: list[str]
    """Those that not every variant has. An earlier variant has neither of these two."""


def render_sweep(
    spec: Spec, index: SweepIndex, manifests: Mapping[str, Manifest], own: Mapping[str, float], concerns: list[Concern]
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
    return render(
        "sweep.html.jinja",
        manifest={"name": f"Sweep of {spec.name}"},
        index=index,
        simulated=spec.blend.simulate_tokens,
        baseline=baseline,
        shares={name: [entry.weights[name] for entry in index.entries.values()] for name in baseline},
        most_epochs={name: max(row.epochs.get(name, 0) for row in rows) for name in baseline},
        rows=rows,
        versions={f"{name}/": manifest for name, manifest in manifests.items()},
        earlier=list(map(row, index.earlier)),
        warnings=folded_warnings(concerns, [*spec.sources, *manifests]),
    )
