import csv
import json
import shlex
from pathlib import Path

import numpy as np
import pytest

import tokenblend
from support import digest, run_steps, sweep_steps, texts
from tokenblend import BlendFileError
from tokenblend.cli.main import main
from tokenblend.experiments.variants import as_sweep, drawn_variants
from tokenblend.spec.budget import shares
from tokenblend.spec.loading import load_spec
from tokenblend.tools.verify import verify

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
    assert len({tuple(row.values()) for row in rows}) == 6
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
    assert {one.name: list(one.weights.values()) for one in result.variants} == {
        "no-code": [1, 0, 0],
        "mix": [0.5, 0.25, 0.25],
    }
    alone, mix = map(splits_of, result.variants)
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


def test_draws_are_seeded_and_lie_around_the_blends_own_weights_at_each_level():
    spec = load_spec(GROUPED)
    own = shares(spec.tree, {})

    def drawn(count, seed=None):
        variants = drawn_variants(as_sweep(spec, count, None, seed), own).values()
        return np.array([list(map(float, shares(one.tree, {}).values())) for one in variants])

    many = drawn(400)
    assert many.shape == (400, 4) and many.min() > 0 and many.std(0).min() > 0.1
    assert many.mean(0) == pytest.approx([0.45, 0.15, 0.3, 0.1], abs=0.03)
    assert abs(np.corrcoef(many[:, 0] / many[:, :2].sum(1), many[:, :2].sum(1))[0, 1]) < 0.15
    assert (drawn(5) == many[:5]).all() and (drawn(5, seed=1) != many[:5]).all()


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
    assert fitted.blend == str(project.root / "blend.yaml") and fitted.weights["web"] > max(
        one.weights["web"] for one in result.variants
    )
    assert any(f"The sweep's store was {project.root}/elsewhere" in warning for warning in fitted.warnings)
