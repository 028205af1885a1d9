import csv
import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

import tokenblend
from support import digest, jsonl, run_steps, sweep_steps, texts
from tokenblend import BlendFileError
from tokenblend.cli.main import main
from tokenblend.experiments.draws import draw_shares
from tokenblend.experiments.variants import as_sweep
from tokenblend.fs.folder import Folder
from tokenblend.spec.budget import shares
from tokenblend.spec.loading import load_spec
from tokenblend.store.layout import Store
from tokenblend.store.manifest import open_blend
from tokenblend.tools.gc import Policy, collect
from tokenblend.tools.verify import verify
from tokenblend.versions.warnings import few_warnings

KEYS = {"target_tokens": 8000, "validation": {"documents": 4}}


@pytest.fixture
def sources(project):
    counts = {"web": 400, "code": 300, "math": 30}
    return [{"path": project.write(f"{name}.jsonl", texts(count, name))} for name, count in counts.items()]


def splits_of(variant):
    words = shlex.split(variant.trainer_arguments["megatron"])
    splits = json.loads(Path(words[words.index("--per-split-data-args-path") + 1]).read_text())
    return {
        split: dict(zip(splits[split][1::2], map(float, splits[split][::2]), strict=True))
        for split in ("train", "valid")
    }


def test_variants_share_their_tokens_and_validation_and_are_listed(project, sources):
    result = sweep_steps(project.blend(*sources[:2], sources[2] | {"max_epochs": 1.5}, **KEYS), 6)
    folder, prefixes = project.out / "sweep", [source.train[0] for source in result.sources]
    assert result.status == "complete" and result.changed and len(list(project.store.glob("merged/*/*/*"))) == 3
    rows = list(csv.DictReader((folder / "weights.csv").open()))
    assert [row.pop("run") for row in rows] == [f"run-00{number}" for number in range(6)]
    assert len({tuple(row.values()) for row in rows}) == 5 and rows[0] == rows[4]
    index = json.loads((folder / "index.json").read_text())
    lines = (folder / "arguments/megatron.txt").read_text().splitlines()
    for variant, row, listed, line in zip(result.variants, rows, index["variants"], lines, strict=True):
        splits, weights = splits_of(variant), [float(value) for value in row.values()]
        assert splits["train"] == pytest.approx(dict(zip(prefixes, weights, strict=True))) and sum(
            weights
        ) == pytest.approx(1)
        assert splits["valid"] == splits_of(result.variants[0])["valid"]
        assert line == listed["trainer_arguments"]["megatron"] == variant.trainer_arguments["megatron"]
        assert all(8000 * weight <= source.tokens for weight, source in zip(weights, result.sources[:2], strict=False))
    with pytest.raises(tokenblend.TokenblendError, match=r"holds a sweep. Give one of its variants"):
        verify(str(project.out))
    most = max(variant.weights["math"] for variant in result.variants)
    assert round(8000 * most) == int(1.5 * result.sources[2].tokens)
    assert (
        len({(Path(one.output_dir) / "current/tokenizer/tokenizer.json").stat().st_ino for one in result.variants}) == 1
    )


def test_a_variant_is_an_ordinary_blend_whose_exports_hold_its_own_mix(project, sources):
    result = sweep_steps(project.blend(*sources, outputs=["megatron", "llmc"], max_epochs=1, **KEYS), 3)
    for variant in result.variants:
        assert not verify(variant.output_dir).problems
        again = run_steps(f"{variant.output_dir}/config.yaml", output_dir=project.root / "again")
        assert digest(again) == digest(result) and {one.name: one.weight for one in again.sources} == variant.weights
        for source in again.exports["llmc"].sources:
            assert 0 <= source.tokens - 8000 * variant.weights[source.name] < 150
        shard = "current/llmc/blend_train_000001.bin"
        assert (project.root / "again" / shard).read_bytes() == (Path(variant.output_dir) / shard).read_bytes()


def test_a_sweep_goes_on_where_it_stopped(project, sources, monkeypatch):
    from tokenblend.versions import write as versions

    blend, publish = project.blend(*sources, **KEYS), versions.publish

    def failing(context, *rest):
        if context.spec.name == "run-002":
            raise OSError(28, "No space left on device")
        return publish(context, *rest)

    monkeypatch.setattr(versions, "publish", failing)
    assert "No space" in sweep_steps(blend, 4).error and not (project.out / "sweep/index.json").exists()
    monkeypatch.undo()
    result = sweep_steps(blend, 4)
    assert [one.changed for one in result.variants] == [False, False, True, False]
    assert [one.status for one in result.sources] == ["cached"] * 3 and not sweep_steps(blend, 4).changed


def test_listed_weights_may_leave_a_source_out_or_bring_one_in(project, sources):
    blend = project.blend(*sources[:2], sources[2] | {"weight": 0}, **KEYS)
    table = project.write("given.csv", b"My ablations\n\nName;Web;Code;Math\nno-code;1;0;0\nmix;0,5;0,25;0,25\n")
    result = sweep_steps(blend, weights=table)
    assert [(one.name, list(one.weights.values())) for one in result.variants] == [
        ("no-code", [1, 0, 0]),
        ("mix", [0.5, 0.25, 0.25]),
        *((f"baseline-{number}", [0.5, 0.5, 0]) for number in (1, 2, 3)),
    ]
    alone, mix = map(splits_of, result.variants[:2])
    assert (len(alone["train"]), len(alone["valid"])) == (1, 3) and alone["valid"] == mix["valid"]
    assert not verify(result.variants[0].output_dir).problems
    assert {one["source_id"] for one in tokenblend.load(result.variants[0].output_dir, seq_length=64)} == {0}
    limited = project.blend(*sources, max_epochs=1, **KEYS, output_dir="limited")
    assert sweep_steps(limited, weights=table).error.startswith("Variant mix: math has")
    assert not (project.root / "limited").exists()


GROUPED = {
    "tokenizer": "unused",
    "output_dir": "out",
    "target_tokens": 10,
    "sources": [
        {"name": "web", "weight": 6, "sources": [{"path": "high", "weight": 3}, {"path": "low", "weight": 1}]},
        {"path": "code", "weight": 3},
        {"path": "math", "weight": 1},
        {"path": "off", "weight": 0},
    ],
}


def test_the_command_and_the_function_pass_on_the_seed_and_the_table(project, sources, monkeypatch, capsys):
    def launch(context, *_, **__):
        launched.append(context.spec.sweep)
        return tokenblend.BlendResult(status="complete", tokens=0, output_dir="", sources=[])

    launched = []
    monkeypatch.setattr("tokenblend.flows.launch.launch", launch)
    blend, table = project.blend(*sources[:2], **KEYS), project.write("given.csv", b"run,web,code\nmix,3,1\n")
    assert main(["sweep", blend, "--variants", "3", "--sweep-seed", "7"]) == 0
    tokenblend.sweep(blend, variants=3, sweep_seed=7)
    assert main(["sweep", blend, "--weights", str(table)]) == 0
    tokenblend.sweep(blend, weights=table)
    asked = [(one.variants, one.seed, list(one.listed)) for one in launched]
    assert asked == [(3, 7, [])] * 2 + [(1, 0, ["mix"])] * 2
    assert main(["sweep", blend, "--weights", str(table), "--sweep-seed", "7"]) == 2
    assert "none are drawn" in capsys.readouterr().err


def test_draws_lie_around_the_blends_own_weights_at_each_level():
    spec = load_spec(GROUPED)
    own = {name: float(share) for name, share in shares(spec.tree, {}).items()}

    def drawn(count, seed=0):
        randoms = (np.random.RandomState([seed, number]) for number in range(count))
        return np.array([list(draw_shares(spec.tree, own, {}, random).values()) for random in randoms])

    many = drawn(400)
    assert many.shape == (400, 4) and many.min() > 0 and many.std(0).min() > 0.1
    assert many.mean(0) == pytest.approx([0.45, 0.15, 0.3, 0.1], abs=0.03)
    assert abs(np.corrcoef(many[:, 0] / many[:, :2].sum(1), many[:, :2].sum(1))[0, 1]) < 0.15


def test_a_larger_sweep_begins_with_a_smaller_one_and_another_seed_draws_others(project, sources):
    def drawn(count, seed):
        blend = project.blend(*sources[:2], output_dir=f"out-{count}-{seed}", **KEYS)
        return [variant.weights for variant in sweep_steps(blend, count, seed=seed).variants]

    small, large, other = drawn(2, 1), drawn(3, 1), drawn(2, 2)
    assert small == large[:2] and small[1] != other[1]


def test_a_column_may_name_a_group(project):
    table = project.write("given.csv", b"run,web,code,math\na,2,1,1\n")
    [variant] = as_sweep(load_spec(GROUPED), None, table).sweep.listed.values()
    assert list(map(float, shares(variant.tree, {}).values())) == [0.375, 0.125, 0.25, 0.25]


@pytest.mark.parametrize(
    ("table", "keys", "message"),
    [
        ("run,web,code\na,1,1\n", {}, "has no column for math"),
        ("run,web,low,code,math\na,1,1,1,1\n", {}, "both `low` and its group"),
        ("run,web,code,math\n../a,1,1,1\n", {}, "line 2: `../a` cannot name a variant's folder"),
        ("run,web,code,math\na,1,1,1\n", {"target_tokens": None}, "needs the budget of one variant"),
    ],
)
def test_mistakes_are_named(project, table, keys, message):
    with pytest.raises(BlendFileError, match=message):
        as_sweep(load_spec(GROUPED | keys), None, project.write("given.csv", table.encode()))


def test_fit_finds_the_blend_of_a_sweep_and_notices_its_overrides(project, sources):
    result = sweep_steps(project.blend(*sources[:2], **KEYS), 5, store=project.root / "elsewhere")
    losses = "".join(f"{one.name},{3 - one.weights['web']}\n" for one in result.variants)
    fitted = tokenblend.fit(
        f"{result.output_dir}/weights.csv", project.write("losses.csv", f"run,loss\n{losses}".encode())
    )
    assert fitted.blend == str(project.root / "blend.yaml") and fitted.weights["web"] == max(
        one.weights["web"] for one in result.variants
    )
    assert any(f"The sweep's store was {project.root}/elsewhere" in warning for warning in fitted.warnings)


def weights_in(project):
    return (project.out / "sweep/weights.csv").read_text().splitlines()


def test_the_blends_own_weights_are_repeated_in_other_orders_with_the_same_validation(project, sources):
    result = sweep_steps(project.blend(sources[0] | {"weight": 3}, sources[1], outputs=["megatron", "llmc"], **KEYS), 9)
    repeats = [variant for variant in result.variants if variant.is_baseline]
    assert [(variant.name, variant.seed) for variant in repeats] == [
        ("run-000", 1234),
        ("run-004", 1235),
        ("run-008", 1236),
    ]
    assert all(variant.weights == {"web": 0.75, "code": 0.25} for variant in repeats)
    index = json.loads((project.out / "sweep/index.json").read_text())
    assert [entry["seed"] for entry in index["variants"]] == [variant.seed for variant in result.variants]
    assert splits_of(repeats[0]) == splits_of(repeats[2]) and repeats[2].trainer_arguments["megatron"].endswith(
        "--seed 1236"
    )

    def different(variants, pattern):
        return len(
            {next(Path(variant.output_dir).glob(f"current/llmc/{pattern}")).read_bytes() for variant in variants}
        )

    assert (different(repeats, "*_train_*"), different(result.variants, "*_val_*")) == (3, 1)
    firsts = {tokenblend.load(variant.output_dir, seq_length=64)[0]["input_ids"].tobytes() for variant in repeats}
    assert len(firsts) == 3


def held(output_dir):
    """Each source's training documents, by the hashes in their prefixes' names, and its share."""
    sources = open_blend(output_dir)[1].sources
    return {one.name: ([part.name for part in one.train], one.weight) for one in sources if one.weight}


@pytest.mark.parametrize(
    "keys",
    [
        {"dedup": "exact", "target_tokens": 3000, "max_epochs": 2, "over_max_epochs": "redistribute"},
        {"dedup": "near", "target_tokens": 3000},
        {"dedup": "exact", "target_documents": 60, "scores": {"s": {"function": "./rules.py:length"}}},
        {"target_tokens": 3000},
    ],
    ids=["exact", "near", "the best documents", "one file twice"],
)
def test_sources_that_compete_for_documents_hold_what_they_would_alone(project, keys):
    rows = texts(90, "web", 50 if keys.get("dedup") == "near" else 30)
    copies = [f"{text} again" for text in rows] if keys.get("dedup") == "near" else rows
    first = project.write("first.jsonl", rows)
    second = project.write("second.jsonl", copies + texts(10, "own")) if "dedup" in keys else first
    project.write("rules.py", b"def length(record):\n    return len(record['text'])\n")
    best = {"keep_best": {"by": "scores.s", "share": 0.8}} if "scores" in keys else {}
    sources = (
        {"name": "a", "path": first},
        {"name": "b", "path": second, **best},
        project.write("c.jsonl", texts(200, "c")),
    )
    blend = project.blend(*sources, **keys)
    table = project.write("given.csv", b"run,a,b,c\nonly-a,1,0,0\nonly-b,0,1,0\nmostly-b,1,6,3\n")
    result = sweep_steps(blend, weights=table)
    assert result.status == "complete", [result.error, *(source.error for source in result.sources)]
    for variant in result.variants[:4]:
        weights = {name: variant.weights.get(name, 0) for name in "abc"}
        alone, own = (
            held(run_steps(blend, weights=weights, output_dir=project.root / "alone").output_dir),
            held(variant.output_dir),
        )
        assert [own.get(name, [None])[0] for name in "ab"] == [alone.get(name, [None])[0] for name in "ab"]
        assert (
            run_steps(
                f"{variant.output_dir}/config.yaml", trust_code=True, output_dir=project.root / "again"
            ).content_id
            == variant.content_id
        )
    assert held(result.variants[2].output_dir)["c"][0] == held(result.variants[3].output_dir)["c"][0], "c is shared"
    collect(Store(Folder(str(project.store))), Policy(delete=True))
    again = sweep_steps(blend, weights=table)
    assert not again.changed and {source.status for source in again.sources} == {"cached"}


def test_sources_without_a_document_in_common_are_shared_under_dedup_and_in_one_file(project):
    path = project.write("a.jsonl", jsonl({"text": text, "part": number % 2} for number, text in enumerate(texts(400))))
    halves = ({"name": f"part{part}", "path": path, "where": f"part == {part}"} for part in (0, 1))
    assert sweep_steps(project.blend(*halves, dedup="exact", **KEYS), 3).status == "complete"
    assert len(list(project.store.glob("merged/*/*/*"))) == 2


def test_a_name_keeps_its_weights(project, sources):
    blend = project.blend(*sources[:2], **KEYS)
    first, before = sweep_steps(blend, 3), weights_in(project)
    reseeded = sweep_steps(blend, 3, seed=7)
    assert not reseeded.changed and "For new draws, raise --variants" in reseeded.warnings[0]
    blend = project.blend(sources[0] | {"weight": 4}, sources[1], **KEYS)
    assert "none has the blend's own" in sweep_steps(blend, 3).warnings[0] and weights_in(project) == before
    grown = sweep_steps(blend, 4)
    assert [variant.weights for variant in grown.variants] == [
        *(variant.weights for variant in first.variants),
        {"web": 0.8, "code": 0.2},
    ]
    listed = sweep_steps(blend, weights=project.write("given.csv", b"run,web,code\nmine,1,9\n"))
    assert len((project.out / "sweep/arguments/megatron.txt").read_text().splitlines()) == len(listed.variants) == 4
    assert set(before) < set(all_rounds := weights_in(project)) and len(all_rounds) == 1 + 4 + 4
    other = project.write("given.csv", b"run,web,code\nmine,2,8\n")
    for lost in ("nothing", "index.json", "weights.csv"):
        (project.out / "sweep" / lost).unlink(missing_ok=True)
        with pytest.raises(BlendFileError, match=r"mine was made with 10.0000% of web, and would now have 20.0000%"):
            sweep_steps(blend, weights=other)
        assert lost == "weights.csv" or weights_in(project) == all_rounds
    shutil.rmtree(project.out / "sweep")
    assert sweep_steps(blend, weights=other).variants[0].weights["web"] == 0.2


def test_a_later_round_lies_around_the_proposal_and_fit_takes_all_rounds(project, sources, monkeypatch):
    def fitted(variants, loss):
        rows = "".join(f"{variant.name},{loss(number, variant.weights)}\n" for number, variant in enumerate(variants))
        losses = project.write("losses.csv", f"run,loss\n{rows}".encode())
        return tokenblend.fit(project.root / "my out/sweep/weights.csv", losses, output=project.root / "fitted.yaml")

    blend, flags = project.blend(*sources[:2], **KEYS), {"output_dir": project.root / "my out", "target_tokens": 2000}
    first = sweep_steps(blend, 8, **flags).variants
    undecided = fitted(first, lambda number, _: 3 + number * 7 % 5 / 100)
    more, command = re.search(r"To add (\d+) runs:\ntokenblend (.*)", undecided.advice).groups()
    assert undecided.verdict == "keep" and undecided.baseline.runs == 2 and undecided.noise
    monkeypatch.setattr("tokenblend.flows.launch.launch", lambda context, *_: launched.append(context.spec) or result)
    launched, result = [], tokenblend.BlendResult(status="complete", tokens=0, output_dir="", sources=[])
    assert main(shlex.split(command)) == 0
    tokenblend.sweep(blend, variants=8 + int(more), around=undecided.output, **flags)
    assert [
        (spec.blend.output_dir, spec.blend.target, spec.sweep.variants, spec.sweep.around.file) for spec in launched
    ] == [(str(flags["output_dir"]), 2000, 8 + int(more), undecided.output)] * 2

    proposal = project.write("edited.yaml", b"{extends: blend.yaml, weights: {web: 19, code: 1}}")
    with pytest.raises(BlendFileError, match="To add 6 around the proposal, give --variants 14"):
        sweep_steps(blend, 6, around=proposal, **flags)
    both = sweep_steps(blend, 16, around=proposal, **flags).variants
    assert [variant.weights for variant in both[:8]] == [variant.weights for variant in first]
    assert both[8].is_baseline and both[9].weights == {"web": 0.95, "code": 0.05}
    assert np.mean([variant.weights["web"] for variant in both[10:]]) > 0.75
    assert not sweep_steps(blend, 16, **flags).changed
    assert fitted(both, lambda _, weights: 3 + weights["code"]).runs == 16


@pytest.mark.parametrize("keys", [{}, {"simulate_tokens": 16_000}, {"dedup": "exact"}])
def test_draws_over_a_limit_are_spread_below_it_and_fit_knows_the_clamped_baseline(project, sources, keys):
    if "dedup" in keys:  # which no estimate foresees
        project.write("math.jsonl", texts(30, "math") * 9)
    blend = project.blend(sources[0], sources[2], max_epochs=1, **KEYS | keys)
    result = sweep_steps(blend, 12)
    [limit] = {variant.weights["math"] for variant in result.variants if variant.is_baseline}
    drawn = sorted(variant.weights["math"] for variant in result.variants if not variant.is_baseline)
    assert len(set(drawn)) == 9 and drawn[0] < limit / 3 < 2 * limit / 3 < drawn[-1] < limit < 0.2
    assert not sweep_steps(blend, 12).changed
    losses = "".join(f"{variant.name},{3 - variant.weights['math']}\n" for variant in result.variants)
    fitted = tokenblend.fit(f"{result.output_dir}/weights.csv", project.write("l.csv", f"run,loss\n{losses}".encode()))
    assert fitted.baseline.runs == 3


def test_a_sweep_warns_of_its_worst_variant_first(project, sources):
    table = project.write("given.csv", b"run,web,math\nsome,1,1\nmost,1,9\nmore,1,3\n")
    result = sweep_steps(project.blend(sources[0] | {"weight": 9}, sources[2], target_tokens=8000), weights=table)
    epochs = f"{7200 / result.sources[1].tokens:.2f} epochs"
    assert [warning.split()[0] for warning in result.warnings] == ["The", "most:", "more:", "some:"]
    assert "no validation set" in result.warnings[0] and result.warnings[1].endswith(f"{epochs}.")
    assert few_warnings(result, 2) == ([result.warnings[0], f"{result.warnings[1]} (2 more like it.)"], 0)
    assert few_warnings(result, 1) == (result.warnings[:1], 1)
    page = (project.out / "sweep/report.html").read_text()
    links = re.findall(r'href="([^"]+)"', page)
    assert (
        re.search(rf"<p>most: .*{epochs}.</p>\s*.*2 more like it", page)
        and len(links) == 2 + 6
        and all((project.out / "sweep" / link).is_file() for link in links)
    )
