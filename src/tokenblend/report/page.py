"""Renders report.html. Jinja escapes every value that the page shows."""

import functools
from collections import Counter
from pathlib import Path

import jinja2
from markupsafe import Markup

from tokenblend.export.trainers import carries_masks
from tokenblend.fs.folder import Folder
from tokenblend.report.decoding import Decode, Decoded, decode_document, load_decoder
from tokenblend.report.engine import describe_engine
from tokenblend.report.exports import export_results
from tokenblend.report.samples import sample_documents
from tokenblend.report.summaries import filters_in_use, grouped_warnings
from tokenblend.spec.checked import Spec
from tokenblend.store.manifest import Manifest, SourceRecord
from tokenblend.store.records import BadLine, BenchmarkHit
from tokenblend.wording import NOTABLE_EPOCHS, counted, short_bytes, short_count

_MOST_ROWS, _BAD_RECORDS = 100, 3
_SAMPLES, _SAMPLE_TOKENS = 3, 160


def _histograms(manifest: Manifest) -> dict[str, list[tuple[int, int]]]:
    """Count each source's documents by powers of two, over the range that any source uses."""
    counts = {source.name: Counter[int]() for source in manifest.sources}
    for source in manifest.sources:
        for part in source.train:
            counts[source.name].update(dict(enumerate(part.length_histogram)))
    used = [power for own in counts.values() for power in +own]
    return {name: [(2**power, own[power]) for power in range(min(used), max(used) + 1)] for name, own in counts.items()}


def _samples(sources: list[SourceRecord], store: Folder, decode: Decode) -> dict[str, list[Decoded]]:
    def read(source: SourceRecord) -> list[Decoded]:
        documents = sample_documents(store / source.merged, source.train[0], _SAMPLES) if source.train else []
        return [decode_document(document, decode, _SAMPLE_TOKENS) for document in documents]

    return dict(zip((source.name for source in sources), store.each(read, sources), strict=True))


def render_report(
    spec: Spec,
    manifest: Manifest,
    saved_tokenizer: Folder,
    hits: list[tuple[str, BenchmarkHit]],
    bad: dict[str, list[BadLine]],
) -> str:
    decode, exports = load_decoder(saved_tokenizer), export_results(manifest)
    hit_counts: dict[str, dict[str, int]] = {}
    for source in manifest.sources:
        for benchmark, count in source.benchmark_hits.items():
            hit_counts.setdefault(benchmark, {})[source.name] = count
    return _render(
        "page.html.jinja",
        manifest=manifest,
        warnings=grouped_warnings(manifest.warnings, spec.sources),
        exports=exports,
        carries_masks=carries_masks(manifest.exports),
        export_shares={
            f"In {name}": {source.name: source.tokens / export.tokens for source in export.sources}
            for name, export in exports.items()
        },
        filters=filters_in_use(spec, manifest),
        bad=[(name, line) for name, lines in bad.items() for line in lines[:_BAD_RECORDS]],
        hits=hits,
        hit_counts=hit_counts,
        most_rows=_MOST_ROWS,
        histograms=_histograms(manifest),
        samples=_samples(manifest.sources, Folder(spec.store), decode),
    )


def render_stages(manifest: Manifest, stages: dict[str, Manifest]) -> str:
    by_stage = [{source.name: source for source in stage.sources if source.weight} for stage in stages.values()]
    names = dict.fromkeys(name for sources in by_stage for name in sources)
    rows = {name: [sources.get(name) for sources in by_stage] for name in names}
    warnings = grouped_warnings(manifest.warnings, [*names, *stages])
    return _render("stages.html.jinja", manifest=manifest, stages=stages, rows=rows, warnings=warnings)


def load_templates() -> None:
    for name in ("head", "parts", "page"):
        _environment().get_template(f"{name}.html.jinja")


def _render(template: str, **values: object) -> str:
    return _environment().get_template(template).render(**values)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "engine": describe_engine,
        "short": short_count,
        "bytes": short_bytes,
        "percent": "{:.2%}".format,
        "number": "{:,}".format,
        "counted": counted,
    }
    # Ends a table's cell. Users' text cannot spell it, since that is escaped.
    environment.globals["NEXT"] = Markup("<next>")
    environment.globals["NOTABLE_EPOCHS"] = NOTABLE_EPOCHS
    return environment
