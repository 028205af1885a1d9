import csv
import json
import re
from html.parser import HTMLParser

import numpy as np
import pytest
import yaml

import tokenblend
from support import run_steps, sweep_steps, texts
from tokenblend.cli.main import main
from tokenblend.experiments.laws import fit_model
from tokenblend.experiments.proposal import find_candidate
from tokenblend.experiments.runs import Runs
from tokenblend.experiments.tables import table_bytes
from tokenblend.limits import LIMITS

SOURCES = ["web", "code", "math"]
# Each metric falls with its own source and rises with the next, so the best mix has some of all three.
SLOPES = np.array([[-3.0, 0.5, 0.0], [0.0, -2.0, 0.5], [0.5, 0.0, -4.0]])
GRID = np.array([(a, b, 200 - a - b) for a in range(201) for b in range(201 - a)]) / 200


@pytest.fixture(autouse=True)
def few_resamples(request, monkeypatch):
    if not request.node.get_closest_marker("slow"):  # those test the interval
        monkeypatch.setattr(LIMITS, "fit_resamples", 8)


def exponential(shares):
    return 2 + np.exp(shares @ SLOPES.T)


def power_law(shares):
    """Not a form that `fit` knows."""
    return 2 + np.array([1.0, 0.5, 0.2]) * (shares + 0.02) ** -0.3


def best_on_grid(law, allowed=slice(None)):
    return GRID[allowed][law(GRID[allowed]).mean(axis=1).argmin()]


def save(path, columns, values):
    path.write_bytes(table_bytes(columns, {f"run-{number:03d}": row for number, row in enumerate(values)}))
    return path


def experiment(folder, law=exponential, count=40, noise=0.005, shares=None, sources=SOURCES, seed=0):
    rng = np.random.default_rng(seed)
    shares = rng.dirichlet(np.ones(3), count) if shares is None else shares
    losses = law(shares) + rng.normal(0, noise, shares.shape)
    return save(folder / "weights.csv", sources, shares), save(folder / "losses.csv", ["a", "b", "c"], losses)


def proposed(result):
    return np.array(list(result.candidate.values()))


def warned(result, words):
    return [warning for warning in result.warnings if words in warning]


@pytest.mark.parametrize(("law", "form"), [(exponential, "exponential"), (power_law, "diminishing returns")])
def test_the_optimum_of_a_known_law_is_recovered_through_noise(tmp_path, law, form):
    result = tokenblend.fit(*experiment(tmp_path, law))
    assert proposed(result) == pytest.approx(best_on_grid(law), abs=0.04)
    assert law(proposed(result)).mean() < law(GRID).mean(axis=1).min() + 0.003
    assert sum(result.weights.values()) == pytest.approx(1, abs=1e-9)
    assert result.predicted_loss == pytest.approx(law(GRID).mean(axis=1).min(), abs=0.01)
    assert result.cross_validation.spearman > 0.97
    assert result.metrics[0].law == form
    assert result.warnings == [] and result.output is None


def test_the_command_predicts_other_weights_for_the_metrics_that_are_named(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    experiment(tmp_path, count=20)
    (tmp_path / "other.csv").write_text("name;MATH;Web;code\nz;20%;50%;30%\ny;60%;10%;30%\n")
    arguments = ["fit", "weights.csv", "losses.csv", "--metric", "C", "--metric", "a", "--predict", "other.csv"]
    assert main([*arguments, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    real = exponential(np.array([[0.5, 0.3, 0.2], [0.1, 0.3, 0.6]]))
    assert result["predicted_runs"] == ["z", "y"]
    assert result["predictions"] == pytest.approx(real[:, [2, 0]].mean(axis=1), abs=0.01)
    assert result["metrics"][0]["predictions"] == pytest.approx(real[:, 2], abs=0.01)
    assert result["weights"]["code"] < 0.05 and result["cross_validation"]["spearman"] > 0.9
    assert yaml.safe_load((tmp_path / "fitted.yaml").read_text()) == {"weights": result["weights"]}
    rows = csv.DictReader((tmp_path / "losses.csv").read_text().splitlines())
    losses = {row["run"]: (float(row["a"]) + float(row["c"])) / 2 for row in rows}
    assert (result["best_run"], result["best_run_loss"]) == min(losses.items(), key=lambda run: run[1])
    assert 0 < result["cross_validation"]["mean_error"] < 0.02
    assert main(arguments) == 0
    assert re.search(rf"web +\S+% +{result['weights']['web']:.2%}", capsys.readouterr().out)


def test_rows_join_by_name_and_those_left_out_are_named(tmp_path):
    weights, losses = experiment(tmp_path, count=14)
    clean = tokenblend.fit(weights, losses, metrics="a")
    header, *rows = losses.read_text().splitlines()
    weights.write_text(weights.read_text() + "lost,1,1,1\ncrashed,1,2,3\n")
    rows = [*(row.replace("run", " RUN") for row in reversed(rows)), "stray,1,2,3", "crashed,NaN,,"]
    losses.write_text("\n".join([header, *rows]))
    result = tokenblend.fit(weights, losses, metrics="a")
    assert (result.weights, result.cross_validation, result.runs) == (clean.weights, clean.cross_validation, 14)
    assert warned(result, "no row of losses: lost") and warned(result, "no row of weights: stray")
    assert warned(result, "crashed (no a)")


def test_noise_is_called_a_poor_fit(tmp_path):
    result = tokenblend.fit(*experiment(tmp_path, lambda shares: 3 + 0 * shares, count=8, noise=0.1), metrics="b")
    assert warned(result, "The fit is poor") and warned(result, "Too few runs to trust: 8 for 3 sources")


def test_a_held_out_run_has_no_say_in_its_prediction():
    shares = np.random.default_rng(0).dirichlet(np.ones(3), 8)
    losses = exponential(shares)[:, 0]
    before, after = (fit_model(shares, losses + change * (np.arange(8) == 2)).held_out for change in (0, 0.1))
    assert before[2] == pytest.approx(after[2], abs=1e-4) and before[3] != pytest.approx(after[3], abs=1e-3)


def test_a_diverged_run_is_named_and_does_not_move_the_proposal(tmp_path):
    def law(shares):
        return exponential(shares) + 8 * (np.arange(len(shares)) == 7)[:, None]

    result = tokenblend.fit(*experiment(tmp_path, law, count=24))
    assert proposed(result) == pytest.approx(best_on_grid(exponential), abs=0.03)
    assert warned(result, "than their weights explain: run-007.")


def test_no_share_leaves_the_range_that_the_runs_had(tmp_path):
    shares = np.random.default_rng(1).dirichlet([10, 40, 40], 12)
    result = tokenblend.fit(*experiment(tmp_path, shares=shares, noise=0.001), metrics="a")
    assert result.verdict == "change" and result.warnings == []
    assert result.weights["web"] == pytest.approx(shares[:, 0].max(), abs=1e-5)
    assert result.weights["code"] == pytest.approx(shares[:, 1].min(), abs=1e-5)


@pytest.mark.slow
def test_shuffled_losses_keep_the_baseline(tmp_path):
    def shuffled(shares):
        return power_law(np.random.default_rng(seed).permutation(shares))

    results = []
    for seed in range(20):
        results.append(tokenblend.fit(*experiment(tmp_path, shuffled, count=16, seed=seed), metrics="a"))
    kept = [result for result in results if result.verdict == "keep"]
    assert len(kept) >= 19
    assert all(result.weights == result.baseline.weights != result.candidate for result in kept)


@pytest.mark.slow
def test_a_real_gain_is_a_change_and_its_interval_holds_the_truth(tmp_path):
    errors, margins = [], []
    for seed in range(20):
        result = tokenblend.fit(*experiment(tmp_path, count=20, noise=0.02, seed=seed), metrics="b")
        baseline = np.array(list(result.baseline.weights.values()))
        real = exponential(baseline)[1] - exponential(proposed(result))[1]
        assert result.verdict == "change"
        errors.append(abs(result.gain.mean - real))
        margins.append(result.gain.high - result.gain.mean)
    assert np.less(errors, margins).sum() >= 17  # a 95% interval does worse in one of 60 such series
    assert np.median(margins) < 6 * np.median(errors)  # for an exact one, the factor is about 3


def test_a_baseline_that_is_as_good_as_any_is_kept_and_its_repeats_give_the_noise(project, capsys):
    best = best_on_grid(exponential)
    blend = base_blend(project, target_tokens=None, weights=as_blend_weights(best))
    shares = np.vstack([np.random.default_rng(3).dirichlet(np.ones(3), 12), [best] * 3])
    weights, losses = experiment(project.root, shares=shares, noise=0.02)
    assert main(["fit", str(weights), str(losses), "--blend", blend, "--output", str(project.root / "k.yaml")]) == 0
    assert "Keep the baseline" in capsys.readouterr().out
    assert "weights" not in yaml.safe_load((project.root / "k.yaml").read_text())
    result = tokenblend.fit(weights, losses, blend=blend)
    repeats = np.loadtxt(losses, delimiter=",", skiprows=13, usecols=(1, 2, 3)).mean(axis=1)
    assert list(result.weights.values()) == pytest.approx(best)
    assert (result.baseline.runs, result.baseline.measured_loss) == (3, pytest.approx(repeats.mean()))
    assert result.noise == pytest.approx(repeats.std(ddof=1))
    assert result.predicted_loss == pytest.approx(result.baseline.predicted_loss)


def test_the_baseline_follows_size_where_the_blend_has_no_weights(project):
    sources = [
        {"name": name, "path": project.write(f"{name}.jsonl", texts(20 * size, name))}
        for size, name in enumerate(SOURCES, 1)
    ]
    blend = project.blend(*sources)
    result = tokenblend.fit(*experiment(project.root, count=6), metrics="a", blend=blend)
    assert result.baseline.weights == pytest.approx({source.name: source.weight for source in run_steps(blend).sources})


@pytest.mark.parametrize("limits", [[0.5, 0.5, 0.05], [0.1, 0.1, 1]])
def test_limits_come_before_staying_near_the_runs(limits):
    web = np.linspace(0, 0.9, 8)
    tried = np.column_stack([web, 0.9 - web, np.full(8, 0.1)])
    runs = Runs(list("abcdefgh"), SOURCES, tried, {"a": exponential(tried)[:, 0]}, [])
    shares = find_candidate(
        runs, {"a": fit_model(tried, runs.losses["a"])}, tried.mean(axis=0), np.array(limits)
    ).shares
    assert shares.sum() == pytest.approx(1) and (shares <= limits).all() and shares[0] == pytest.approx(limits[0])


def test_a_share_that_no_run_changed_stays(tmp_path):
    web = np.linspace(0, 0.9, 12)
    result = tokenblend.fit(*experiment(tmp_path, shares=np.column_stack([web, 0.9 - web, np.full(12, 0.1)])))
    assert proposed(result) == pytest.approx(best_on_grid(exponential, GRID[:, 2] == 0.1), abs=0.02)
    assert result.weights["math"] == pytest.approx(0.1) and warned(result, "never changed some shares")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: "\n".join(text.splitlines()[:5]), "Too few runs: 4 can be used, but 3 sources need at least 5"),
        (lambda text: text.replace("run-", "job-"), "No run is in both tables"),
        (lambda text: text.replace("a,b", "mmlu_acc,b"), "`mmlu_acc` sounds like a score"),
        (lambda text: re.sub(r",[\d.]+", ",3", text), "`a` is the same in every run"),
    ],
)
def test_losses_that_cannot_be_fitted_are_refused(tmp_path, capsys, change, message):
    weights, losses = experiment(tmp_path)
    losses.write_text(change(losses.read_text()))
    assert main(["fit", str(weights), str(losses), "--output", str(tmp_path / "new.yaml")]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "new.yaml").exists()


def test_tables_in_the_wrong_order_are_refused(tmp_path):
    with pytest.raises(tokenblend.BlendFileError, match="Give the weights first"):
        tokenblend.fit(*reversed(experiment(tmp_path)))


def test_columns_that_are_no_losses_are_named(tmp_path):
    weights, losses = experiment(tmp_path, count=6)
    losses.write_text("run,state,step,loss,seconds\n" + "".join(f"run-00{n},ok,9,3.{n},{n}00\n" for n in range(6)))
    result = tokenblend.fit(weights, losses)
    assert warned(result, "no numbers that differ: state, step") and warned(result, "`seconds` varies over ten times")


def as_blend_weights(shares):
    return dict(zip(SOURCES, shares.tolist(), strict=True)) | {"technical": float(shares[1:].sum())}


def base_blend(project, **keys):
    web, code, math = ({"name": name, "path": project.write(f"{name}.jsonl", texts(40, name))} for name in SOURCES)
    group = {"name": "technical", "sources": [code | {"weight": 1}, math | {"weight": 0, "max_epochs": 2}]}
    return project.blend(web, group, **{"target_tokens": 16_000} | keys)


def test_the_proposal_is_the_best_within_the_limits_and_runs_beside_its_base(project):
    blend = base_blend(project, target_tokens=2000, simulate_tokens=16_000)
    base = run_steps(blend)
    result = tokenblend.fit(*experiment(project.root, count=20), blend=blend, output=project.root / "trials/best.yaml")
    ran = run_steps(result.output)
    assert (ran.error, ran.status, ran.output_dir) == (None, "complete", f"{project.out}-best")
    assert {source.name: source.weight for source in ran.sources} == pytest.approx(result.weights)
    assert sum(source.cap for source in ran.sources) == pytest.approx(16_000, abs=3)
    assert all(source.train[0].startswith(str(project.store)) for source in ran.sources)
    assert project.manifest()["version"] == base.version
    limit = 2 * project.source(project.root / "math.jsonl", file="whole.yaml").tokens / 16_000
    assert best_on_grid(exponential)[2] > limit + 0.05
    assert result.weights["math"] == pytest.approx(limit, abs=1e-4)
    assert proposed(result) == pytest.approx(best_on_grid(exponential, GRID[:, 2] <= limit), abs=0.025)


def test_a_sweeps_weights_lead_to_its_blend(project):
    variants = sweep_steps(blend := base_blend(project, target_tokens=1000), variants=4).variants
    losses = {one.name: [3 + (one.weights["web"] - 2) ** 2] for one in variants}
    (project.root / "losses.csv").write_bytes(table_bytes(["loss"], losses))
    result = tokenblend.fit(project.out / "sweep/weights.csv", project.root / "losses.csv")
    assert (result.blend, result.budget_tokens, list(result.weights)) == (blend, 1000, ["web", "code"])


def test_the_command_extends_the_blend_that_it_is_given(project):
    blend, output = base_blend(project, target_tokens=None), project.root / "best.yaml"
    assert main(["fit", *map(str, experiment(project.root, count=6)), "--blend", blend, "--output", str(output)]) == 0
    assert yaml.safe_load(output.read_text())["extends"] == "./blend.yaml"


def test_a_proposal_for_stages_has_their_whole_budget_and_says_that_it_replaces_them(project):
    stages = [{"name": "main", "target_tokens": 3000}, {"name": "anneal", "target_tokens": 1000}]
    blend = base_blend(project, target_tokens=None, stages=stages)
    result = tokenblend.fit(*experiment(project.root, count=11), blend=blend, output=project.root / "best.yaml")
    planned = tokenblend.plan(result.output)
    assert not planned.stages and sum(source.cap for source in planned.sources) == pytest.approx(4000, abs=3)
    assert warned(result, "replaces the blend's `stages`")


def test_sources_too_small_for_the_budget_are_refused(project):
    blend = base_blend(project, max_epochs=1, target_tokens="1M")
    with pytest.raises(tokenblend.BlendFileError, match=r"within `max_epochs`, the sources give about .* of the 1.0M"):
        tokenblend.fit(*experiment(project.root), blend=blend)


def test_only_an_unedited_proposal_for_the_same_blend_is_replaced(project):
    tables, blend, output = experiment(project.root, count=11), base_blend(project), project.root / "best.yaml"

    def refused(message, **options):
        before = {path: path.read_bytes() for path in project.root.glob("*.*")}
        with pytest.raises(tokenblend.BlendFileError, match=message):
            tokenblend.fit(*tables, **{"blend": blend, "output": output} | options)
        assert {path: path.read_bytes() for path in project.root.glob("*.*")} == before

    for metric in "ab":
        result = tokenblend.fit(*tables, blend=blend, output=output, metrics=metric)
        assert yaml.safe_load(output.read_text())["weights"]["web"] == result.weights["web"]
    refused("is a proposal for ./blend.yaml", blend=output)
    refused("blend.yaml exists", output=blend)
    project.write("notes.html", b"mine")
    refused("notes.html exists", output=project.root / "notes.yaml")
    output.write_text(output.read_text() + "seed: 1\n")
    refused("best.yaml exists")


def test_the_page_shows_each_run_and_effect_and_keeps_names_as_text(tmp_path):
    names = ["<script>x</script>", 'a" onload="y', "{{ 1 }}"]
    result = tokenblend.fit(*experiment(tmp_path, count=12, sources=names), metrics="a", output=tmp_path / "p.yaml")
    page, tags, words = HTMLParser(), [], []
    page.handle_starttag = lambda tag, attributes: tags.extend([tag, *dict(attributes)])
    page.handle_data = words.append
    page.feed((tmp_path / "p.html").read_text())
    assert result.page == str(tmp_path / "p.html")
    assert tags.count("circle") == 12 and not {"script", "onload", "src", "href"} & set(tags)
    assert set(names) <= set(words)
    usual = np.random.default_rng(0).dirichlet(np.ones(3), 12).mean(axis=0)
    real = exponential(0.9 * usual + 0.1 * np.eye(3))[:, 0] - exponential(usual)[0]
    assert [float(word) for word in words if re.fullmatch(r"[-+]0\.\d+", word)] == pytest.approx(real, abs=0.005)
