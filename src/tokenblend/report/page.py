"""Renders report.html, with its samples and its summaries."""

import functools
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

import jinja2
import numpy as np
from markupsafe import Markup, escape

from tokenblend.errors import redact
from tokenblend.export.trainers import carries_masks, main_outputs
from tokenblend.fs.folder import Folder
from tokenblend.report.decoding import Decode, Decoded, decode_document, excerpt, load_decoder
from tokenblend.report.engine import describe_engine
from tokenblend.report.exports import export_results
from tokenblend.report.mix import MixRow, mix_of_blend, mix_of_run, repeated_tokens
from tokenblend.report.near_pairs import shown_pairs
from tokenblend.selection.decontaminate import ITEM_CHARS
from tokenblend.selection.filters.table import filters_of
from tokenblend.selection.score_survey import EXAMPLE_CHARS
from tokenblend.spec.checked import Spec
from tokenblend.store.columns import LOSS_MASK
from tokenblend.store.layout import BESIDE_REPORT, MANIFEST, STAGES
from tokenblend.store.manifest import Manifest, SourceRecord
from tokenblend.store.prefixes import Document, Index
from tokenblend.store.records import BadLine, BenchmarkHit, Distribution, NearPair, Part
from tokenblend.versions.warnings import Concern, folded_warnings
from tokenblend.wording import NOTABLE_EPOCHS, counted, short_bytes, short_count, some_of

_SMALL_INDEX_BYTES = 1 << 20
_MOST_ROWS, _BAD_RECORDS = 100, 3
_SAMPLES, _SAMPLE_TOKENS = 3, 160
_LETTER = "[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc\U00010800-\U00010fff\U0001e800-\U0001efff\u200f\u202b\u202e\u2067]"
_RIGHT_TO_LEFT = re.compile(f"{_LETTER}(?:[ _\u200c\u200d-]?{_LETTER})*")
_TITLE = re.compile(rf"^\[[a-z, ]+\](?= {_LETTER})", re.MULTILINE)


def sample_documents(folder: Folder, part: Part, count: int) -> list[Document]:
    """Read up to `count` evenly spaced documents, in few requests: the part's record says what files it has."""
    name = f"{part.name}.idx"
    size_bytes = part.files[name].size_bytes
    whole = folder.read(name) if size_bytes <= _SMALL_INDEX_BYTES else None
    index = Index.open(
        redact(folder.path(name)),
        lambda start, end: folder.read(name, start, end) if whole is None else whole[start:end],
        size_bytes,
    )

    def read(number: int) -> Document:
        # A document with no tokens has no sequence, so the sequences are the documents worth showing.
        start_bytes, tokens = int(index.starts_bytes(number, number + 1)[0]), int(index.lengths(number, number + 1)[0])
        data = folder.read(f"{part.name}.bin", start_bytes, start_bytes + tokens * index.token_bytes)
        ids, start = np.frombuffer(data, index.dtype), start_bytes // index.token_bytes
        if LOSS_MASK.name not in part.columns:
            return Document(ids)
        return Document(ids, np.frombuffer(folder.read(part.name + LOSS_MASK.suffix, start, start + tokens), np.uint8))

    count = min(count, index.sequences)
    return folder.each(read, [number * index.sequences // count for number in range(count)])


@dataclass
class FilterRow:
    rule: str
    sources: list[str] = field(default_factory=list)
    dropped: int = 0
    records: int = 0


def filters_in_use(spec: Spec, manifest: Manifest) -> list[FilterRow]:
    """List each rule of the blend file that leaves documents out, with what it has dropped."""
    blend, found = spec.blend, dict[str, FilterRow]()
    for source in manifest.sources:
        entry, where = spec.sources[source.name].entry, spec.sources[source.name].whole_where
        rules = {filter.reason: f"{name}: {getattr(entry, name)}" for name, filter in filters_of(entry).items()}
        if entry.map:
            rules["mapped_out"] = f"map: {redact(entry.map)}"
        if where:
            rules["filtered"] = f"where: {where}"
        if entry.keep_best:
            rules["not_best"] = f"keep_best: {entry.keep_best}"
        if entry.overlong == "drop" or (entry.max_document_tokens and not source.has_token_output):
            rules["too_long"] = f"max_document_tokens: {entry.max_document_tokens}"
        if blend.exclude:
            rules["excluded"] = "exclude"
        if spec.benchmarks:
            rules["contaminated"] = f"decontaminate: {some_of(benchmark.name for benchmark in spec.benchmarks)}"
        if manifest.after:
            rules["already_used"] = f"after: {some_of(manifest.after)}"
        if blend.dedup:
            rules["duplicate"] = "dedup: exact" if blend.dedup == "exact" else "dedup: near, exact copies"
        if blend.dedup == "near":
            rules["near_duplicate"] = "dedup: near"
        for reason, rule in rules.items():
            row = found.setdefault(rule, FilterRow(rule))
            row.sources.append(source.name)
            row.dropped += source.counts.dropped.get(reason, 0)
            row.records += source.counts.records
    return list(found.values())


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
        return [decode_document(document, decode, _SAMPLE_TOKENS, source.kind) for document in documents]

    return dict(zip((source.name for source in sources), store.each(read, sources), strict=True))


def _export_shares(manifest: Manifest, row: MixRow) -> Iterator[float]:
    """Give the row's share of each export's training split."""
    for export in manifest.exports.values():
        held = {name: manifest.unit.of(own.tokens, own.documents) for name, own in export.sources["train"].items()}
        yield sum(held.get(name, 0) for name in row.sources) / sum(held.values())


def render_report(
    spec: Spec,
    manifest: Manifest,
    concerns: list[Concern],
    saved_tokenizer: Folder,
    hits: list[tuple[str, BenchmarkHit]],
    bad: dict[str, list[BadLine]],
    near: dict[str, list[NearPair]],
    distributions: list[tuple[str, Distribution]],
) -> str:
    decode, exports = load_decoder(saved_tokenizer), export_results(manifest)
    hit_counts: dict[str, dict[str, int]] = {}
    for source in manifest.sources:
        for benchmark, count in source.benchmark_hits.items():
            hit_counts.setdefault(benchmark, {})[source.name] = count
    return render(
        "page.html.jinja",
        manifest=manifest,
        warnings=folded_warnings(concerns, list(spec.sources)),
        exports=exports,
        mix=mix_of_blend(spec, manifest),
        carries_masks=carries_masks(main_outputs(spec.blend, manifest.exports)),
        export_titles=[f"In {name}" for name in manifest.exports],
        export_shares=functools.partial(_export_shares, manifest),
        filters=filters_in_use(spec, manifest),
        bad=[(name, line) for name, lines in bad.items() for line in lines[:_BAD_RECORDS]],
        near=shown_pairs(manifest, Folder(spec.store), near, decode),
        distributions=distributions,
        hits=hits,
        hit_counts=hit_counts,
        most_rows=_MOST_ROWS,
        histograms=_histograms(manifest),
        samples=_samples(manifest.sources, Folder(spec.store), decode),
    )


def render_stages(spec: Spec, manifest: Manifest, concerns: list[Concern], stages: dict[str, Manifest]) -> str:
    return render(
        "stages.html.jinja",
        manifest=manifest,
        stages=stages,
        versions={f"{STAGES}/{name}/": stage for name, stage in stages.items()},
        repeated_tokens=repeated_tokens(stages),
        mix=mix_of_run(spec, list(stages.values())),
        mixes={name: {row.name: row for row in mix_of_blend(spec, stage)} for name, stage in stages.items()},
        warnings=folded_warnings(concerns, [*spec.sources, *stages]),
    )


def _as_prose(text: str) -> Markup:
    """Keep right-to-left words from pulling in the numbers and names beside them."""
    return Markup(_RIGHT_TO_LEFT.sub(r"<bdi>\g<0></bdi>", str(escape(text))))


def _as_sample(text: str) -> Markup:
    """Keep a title such as [chosen] from deciding the direction of a line of right-to-left text."""
    return Markup(_TITLE.sub(r"<bdi>\g<0></bdi>", str(escape(text))))


def _as_warning(warning: str, versions: Mapping[str, Manifest]) -> Markup:
    """Mark up its keys, and link the file that it says to see. `versions` are by their folders, seen from the page."""
    page = Markup(re.sub("`([^`<]+)`", r"<code>\1</code>", str(_as_prose(warning))))
    for name in (name for name in BESIDE_REPORT if f"see {name}" in warning):
        for way, manifest in versions.items():
            if warning.endswith(tuple(manifest.warnings)):
                return page.replace(f"see {name}", Markup('see <a href="{}">{}</a>').format(quote(way + name), name))
    return page


def load_templates() -> None:
    for name in ("head", "parts", "page"):
        _environment().get_template(f"{name}.html.jinja")


def render(template: str, **values: object) -> str:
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
        "zip": zip,
        "item": functools.partial(excerpt, most_chars=ITEM_CHARS),
        "example": functools.partial(excerpt, most_chars=EXAMPLE_CHARS),
        "prose": _as_prose,
        "sample": _as_sample,
        "warning": _as_warning,
    }
    # Ends a table's cell. Users' text cannot spell it, since that is escaped.
    environment.globals["NEXT"] = Markup("<next>")
    environment.globals |= {"NOTABLE_EPOCHS": NOTABLE_EPOCHS, "BESIDE_REPORT": BESIDE_REPORT, "MANIFEST": MANIFEST}
    return environment
