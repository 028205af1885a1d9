"""Sums up what each export holds, for the result of a run and for the report."""

import msgspec

from tokenblend.export.formats.format import format_class
from tokenblend.results import ExportedSource, ExportResult
from tokenblend.store.manifest import Manifest


def export_results(manifest: Manifest) -> dict[str, ExportResult]:
    results = {}
    for format, export in manifest.exports.items():
        train, valid = (
            [
                ExportedSource(name=source.name, **msgspec.structs.asdict(counts[source.name]))
                for source in manifest.sources
                if source.name in counts
            ]
            for counts in (export.sources["train"], export.sources["valid"])
        )
        results[format] = ExportResult(
            tokens=sum(source.tokens for source in train),
            trainable_tokens=sum(source.trainable_tokens for source in train),
            truncated_tokens=sum(source.truncated_tokens for source in train),
            dropped_tokens=sum(source.dropped_tokens for source in train),
            sources=train,
            valid_sources=valid,
            packing_efficiency=export.packing_efficiency,
            note=format_class(format).note,
        )
    return results
