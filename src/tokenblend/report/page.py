"""Renders report.html. Jinja escapes every value that the page shows."""

import functools
import itertools
from pathlib import Path

import jinja2

from tokenblend.formats.prefix import Prefix
from tokenblend.fs.folder import Folder
from tokenblend.report.engine import describe_engine
from tokenblend.report.exports import export_results
from tokenblend.report.samples import decode_document, load_decoder
from tokenblend.store.manifest import Manifest, SourceRecord
from tokenblend.store.records import BenchmarkHit
from tokenblend.wording import short_bytes, short_count

_SHOWN_HITS = 100
_SAMPLES, _SAMPLE_TOKENS = 3, 160


def _histogram(source: SourceRecord) -> list[int]:
    return [
        sum(counts) for counts in itertools.zip_longest(*(part.length_histogram for part in source.train), fillvalue=0)
    ]


def render_report(
    manifest: Manifest, store: Folder, saved_tokenizer: Folder, hits: list[tuple[str, BenchmarkHit]]
) -> str:
    decode = load_decoder(saved_tokenizer)
    supplied = {source.name: source.supplied_tokens for source in manifest.sources}
    histograms = {source.name: _histogram(source) for source in manifest.sources}
    used = [power for counts in histograms.values() for power, count in enumerate(counts) if count]
    rows = [
        {
            "source": source,
            "real_share": supplied[source.name] / sum(supplied.values()),
            "unique_share": source.counts.tokens / manifest.tokens,
            "histogram": [
                (2**power, (histograms[source.name] + [0] * 32)[power]) for power in range(min(used), max(used) + 1)
            ],
            "samples": [
                decode_document(document, decode, _SAMPLE_TOKENS)
                for part in source.train[:1]
                for document in Prefix(store.path(f"{source.merged}/{part.name}")).spread(_SAMPLES)
            ],
        }
        for source in manifest.sources
    ]
    return (
        _environment()
        .get_template("page.html.jinja")
        .render(manifest=manifest, hits=hits, most_hits=_SHOWN_HITS, rows=rows, exports=export_results(manifest))
    )


def render_stages(manifest: Manifest, stages: dict[str, Manifest]) -> str:
    by_stage = [{source.name: source for source in stage.sources if source.weight} for stage in stages.values()]
    names = dict.fromkeys(name for sources in by_stage for name in sources)
    rows = {name: [sources.get(name) for sources in by_stage] for name in names}
    return _environment().get_template("stages.html.jinja").render(manifest=manifest, stages=stages, rows=rows)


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
    }
    return environment
