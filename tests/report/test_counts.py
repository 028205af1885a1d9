"""What results, the terminal and the report say that each export holds and lost."""

import re
from dataclasses import asdict

import pytest

from support import expected_ids, texts
from tokenblend.cli.results import print_result
from tokenblend.fs.folder import Folder
from tokenblend.spec.loading import load_spec
from tokenblend.spec.outputs import Outputs
from tokenblend.tools.gc_names import own_files

PAIRS = [{"q": "Why " * (n % 40) + "?", "a": text.strip()} for n, text in enumerate(texts(120, "answer", words=12))]
LENGTHS = list(map(len, expected_ids(f"{pair['q']}\n{pair['a']}" for pair in PAIRS)))
RESPONSES = list(map(len, expected_ids(pair["a"] for pair in PAIRS)))


def sources(project):
    """Weighted by size, so that neither repeats."""
    pairs = {"path": project.write("pairs.jsonl", PAIRS), "prompt_field": "q", "response_field": "a", "weight": None}
    return pairs, {"path": project.write("short.jsonl", texts(50, words=3)), "weight": None}


def expected_counts(longest):
    kept = [(n, n - response) for n, response in zip(LENGTHS, RESPONSES, strict=True) if n - response < longest]
    return {
        "name": "pairs",
        "documents": len(kept),
        "tokens": sum(min(n, longest) for n, _ in kept),
        "trainable_tokens": sum(min(n, longest) - prompt for n, prompt in kept),
        "truncated": sum(n > longest for n, _ in kept),
        "truncated_tokens": sum(max(n - longest, 0) for n, _ in kept),
        "dropped": len(PAIRS) - len(kept),
        "dropped_tokens": sum(LENGTHS) - sum(n for n, _ in kept),
    }


@pytest.mark.parametrize(
    ("format", "options", "longest"),
    [
        ("hf", {"seq_length": 32}, 32),
        ("hf", {"seq_length": 32, "pack": True}, 32),
        ("llmq", {"pad_to": 32}, 32),
        ("packed_parquet", {"seq_length": 32}, 33),
        ("packed_parquet", {"seq_length": 35, "pad_seq_to_mult": 8}, 33),
    ],
)
def test_every_place_gives_what_an_export_cut_of_each_source(project, capsys, format, options, longest):
    pairs, short = sources(project)
    result, expected = (
        project.run(pairs | {"overlong": "truncate"}, short, outputs={format: options}),
        expected_counts(longest),
    )
    assert all(expected.values())
    pairs, short = result.exports[format].sources
    assert asdict(pairs) == expected
    assert (short.tokens, short.truncated, short.dropped) == (result.sources[1].tokens, 0, 0)
    assert [one.trainable_tokens for one in result.sources] == [sum(RESPONSES), short.tokens]

    lost = expected["truncated_tokens"] + expected["dropped_tokens"]
    assert not any("longer than" in warning for warning in result.warnings)  # `overlong` asked for the cuts
    print_result(result, load_spec(project.root / "blend.yaml"))
    shown = capsys.readouterr().out
    trainable = pairs.trainable_tokens + short.tokens
    assert f"Published {result.tokens - lost:,} tokens ({trainable:,} trainable) for {format} in " in shown
    assert re.search(rf"\npairs +{pairs.truncated_tokens:,} from .* {pairs.dropped_tokens:,} from ", shown)
    assert ("TRL ignores its mask" in shown) == (format == "packed_parquet")
    report = (project.out / "report.html").read_text()
    assert f'"Tokens cut off">{pairs.truncated_tokens:,}<' in report and f'dropped">{pairs.dropped_tokens:,}<' in report
    assert f'tokens">{sum(LENGTHS):,}</td><td data-title="Trainable">{sum(RESPONSES):,}<' in report


def test_a_format_without_masks_trains_on_every_token(project):
    export = project.run(*sources(project), outputs=["llmc"]).exports["llmc"]
    assert export.sources[0].trainable_tokens == sum(LENGTHS)


def test_an_exports_validation_is_counted_apart(project):
    result = project.run(project.write("a.jsonl", texts(40)), outputs=["hf"], validation={"documents": 5})
    [source], export = result.sources, result.exports["hf"]
    assert [(one.documents, one.tokens) for one in export.valid_sources] == [(5, source.valid_tokens)]
    assert export.tokens == source.tokens


def test_gc_knows_every_file_of_every_format(project):
    keys = {"trainer": {"seq_length": 64}, "validation": {"documents": 5}}
    outputs = [name for name in Outputs.model_fields if name not in ("records", "megatron_logits")]
    project.run(*sources(project), outputs=outputs, **keys)
    for kind, path in (("exports", project.store / "exports"), ("versions", (project.out / "current").resolve())):
        folder = Folder(str(path))
        assert sorted(own_files(folder, kind)) == sorted(folder.files())
