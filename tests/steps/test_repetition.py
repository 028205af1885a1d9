"""`simulate_tokens` and `over_max_epochs`."""

import re
from fractions import Fraction

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import tokenblend
from support import digest, run_steps, texts, texts_of
from tokenblend import BlendFileError
from tokenblend.fs.folder import Folder
from tokenblend.spec.budget import within_limits
from tokenblend.spec.tree import Group, Source
from tokenblend.store.layout import Store
from tokenblend.tools.gc import Policy, collect

CLAMP = {"over_max_epochs": "redistribute"}


@pytest.fixture
def data(project):
    """Each source's entry, and its size."""
    counts = {"tiny": 20, "small": 100, "large": 2000}
    entries = {name: {"path": project.write(f"{name}.jsonl", texts(count, name))} for name, count in counts.items()}
    whole = project.run(*entries.values(), output_dir="whole", max_epochs=100)
    return entries, {one.name: one.tokens for one in whole.sources}


def test_a_proxy_repeats_each_source_as_the_large_run_does(project, data):
    entries, sizes = data
    sources = entries["small"], entries["large"]
    large = project.run(*sources, target_tokens=60_000, output_dir="large")
    blend = project.blend(*sources, target_tokens=20_000, simulate_tokens=60_000)
    planned, proxy = tokenblend.plan(blend), run_steps(blend)
    assert large.sources[0].epochs == 30_000 / sizes["small"] > 4
    assert [one.epochs for one in proxy.sources] == pytest.approx([one.epochs for one in large.sources], rel=0.06)
    assert [one.weight for one in proxy.sources] == [0.5, 0.5]
    assert all(
        set(texts_of(part)) < set(texts_of(whole)) for part, whole in zip(proxy.sources, large.sources, strict=True)
    )
    assert [one.cap for one in planned.sources] == [one.cap for one in proxy.sources]
    assert planned.sources[0].epochs == pytest.approx(large.sources[0].epochs, rel=0.01)
    assert not any("repeat" in warning for warning in proxy.warnings)
    assert "stands for the large run" in project.error(
        *sources, target_tokens=20_000, simulate_tokens=60_000, max_epochs=4
    )


@pytest.mark.parametrize("rule", ["fail", "redistribute"])
def test_the_error_of_an_estimate_does_not_overrule_a_weight_that_the_large_run_accepts(project, data, rule):
    """The estimate takes the held-out documents to be of the usual length, and by this seed they are short."""
    entries, _ = data
    sources, keys = (entries["tiny"], entries["large"]), {"max_epochs": 4, "validation": {"documents": 8}, "seed": 0}
    budget = 2 * int(3.97 * project.source(entries["tiny"], **keys).tokens)
    assert project.run(*sources, target_tokens=budget, **keys).sources[0].epochs == pytest.approx(3.97, abs=0.01)
    blend = project.blend(*sources, target_tokens=budget // 2, simulate_tokens=budget, over_max_epochs=rule, **keys)
    planned, proxy = tokenblend.plan(blend), run_steps(blend)
    assert planned.sources[0].epochs > 4.1 and not planned.sources[0].error
    assert [source.weight for source in proxy.sources] == [0.5, 0.5]
    assert any("tiny may be over its `max_epochs` of 4" in warning for warning in proxy.warnings)


def test_a_source_too_small_to_scale_down_is_warned_of(project, data):
    result = project.run(
        data[0]["tiny"], data[0]["large"], target_tokens=2000, simulate_tokens=1_000_000, max_epochs=1000
    )
    assert any("tiny would repeat" in text and "cannot be cut from whole documents" in text for text in result.warnings)


def test_simulated_stages_stay_within_the_scaled_source(project, data):
    entries, sizes = data
    stages = [{"name": name, "target_tokens": sizes["large"] // 20} for name in "abcd"]
    result = project.run(entries["large"], stages=stages, simulate_tokens=2 * sizes["large"])
    assert [round(stage.sources[0].epochs, 1) for stage in result.stages] == [1.0, 1.0, 1.5, 2.0]
    assert len({text for stage in result.stages for text in texts_of(stage.sources[0])}) == pytest.approx(200, rel=0.15)


def test_a_clamped_weight_is_shared_out_until_every_source_fits(project, data):
    entries, sizes = data
    budget = 5 * sizes["small"]  # small fits at first, and not with its part of what tiny cannot give
    blend = project.blend(*entries.values(), target_tokens=budget, max_epochs=2, **CLAMP)
    planned, result = tokenblend.plan(blend), run_steps(blend)
    drawn = [2 * sizes["tiny"], 2 * sizes["small"], budget - 2 * sizes["tiny"] - 2 * sizes["small"]]
    assert [one.cap for one in result.sources] == [one.cap for one in planned.sources] == drawn
    assert (
        [one.weight for one in result.sources] == [one.weight for one in planned.sources] == [n / budget for n in drawn]
    )
    assert [one.epochs for one in result.sources[:2]] == [2, 2] and result.sources[2].tokens >= drawn[2]
    assert [sum("in place of 33.33%" in text for text in one.warnings) for one in (planned, result)] == [1, 1]
    collect(Store(Folder(str(project.store))), Policy(delete=True))
    assert all(one.cached for one in tokenblend.plan(blend).sources)
    assert digest(run_steps(blend, store=project.root / "empty")) == digest(result)


def test_a_budget_that_the_limits_cannot_fill_is_refused_with_both_numbers(project, data):
    entries, sizes = data
    error = project.error(entries["tiny"], entries["small"], target_tokens=50_000, max_epochs=2, **CLAMP)
    assert f"give {2 * (sizes['tiny'] + sizes['small']):,} tokens" in error and "the budget is 50,000" in error
    assert tokenblend.plan(project.root / "blend.yaml").error == error


def test_a_limit_below_one_epoch_counts_against_the_whole_source(project, data):
    entries, sizes = data
    limited = entries["small"] | {"max_epochs": 0.5}
    assert project.run(limited, entries["large"], target_tokens=sizes["small"] // 2).status == "complete"
    assert "over `max_epochs` of 0.5" in project.error(limited, entries["large"], target_tokens=sizes["small"] * 3 // 2)
    assert project.run(limited, entries["large"], target_tokens=30_000, **CLAMP).sources[0].cap == sizes["small"] // 2


def test_a_later_stage_gets_what_the_limit_has_left(project, data):
    entries, sizes = data
    stages = [{"name": name, "target_tokens": 3 * sizes["tiny"]} for name in "abc"]
    blend = project.blend(entries["tiny"], entries["large"], stages=stages, max_epochs=2, **CLAMP)
    planned, result = tokenblend.plan(blend), run_steps(blend)
    caps = [(3 * sizes["tiny"] + 1) // 2, sizes["tiny"] // 2, 0]
    assert [[stage.sources[0].cap for stage in one.stages] for one in (planned, result)] == [caps, caps]
    assert result.sources[0].epochs == 2


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"simulate_tokens": 10}, "`simulate_tokens` needs a budget"),
        (CLAMP, "needs a budget"),
        ({"simulate_tokens": 10, "target_tokens": 20}, "10 is less than this blend's 20 tokens"),
        ({"caps": {"b": 5}}, "`caps` names `b`, which is no source"),
    ],
)
def test_mistakes_are_named(project, keys, message):
    with pytest.raises(BlendFileError, match=message):
        project.run("a.jsonl", **keys)


@given(st.lists(st.tuples(st.integers(1, 20), st.integers(0, 60)), min_size=4, max_size=4))
def test_clamping_fills_the_budget_in_proportion_and_within_the_group_first(pairs):
    a, b, c, d = (Source(name, None, None) for name in "abcd")
    total = sum(weight for weight, _ in pairs)
    asked = {name: Fraction(weight, total) for name, (weight, _) in zip("abcd", pairs, strict=True)}
    limits = {name: Fraction(limit, 100) for name, (_, limit) in zip("abcd", pairs, strict=True)}
    flat = within_limits(Group("", None, 1, [a, b, c, d]), asked, limits)
    nested = within_limits(Group("", None, 1, [Group("g", None, 1, [a, b]), c, d]), asked, limits)
    assert (flat is None) == (nested is None) == (sum(limits.values()) < 1)
    for shares in (flat, nested) if flat else ():
        assert sum(shares.values()) == 1 and all(shares[name] <= limits[name] for name in shares)
    if flat:
        factors = {flat[name] / asked[name] for name in flat if flat[name] < limits[name]}
        assert len(factors) <= 1 and all(flat[name] / asked[name] <= most for name in flat for most in factors)
        assert nested["a"] + nested["b"] >= min(asked["a"] + asked["b"], limits["a"] + limits["b"])


def test_a_proxy_is_clamped_to_the_weights_of_the_large_run(project, data):
    sources, keys = (data[0]["tiny"], data[0]["large"]), {"max_epochs": 4, **CLAMP}
    large = project.run(*sources, target_tokens=60_000, **keys)
    proxy = project.run(*sources, target_tokens=6000, simulate_tokens=60_000, **keys)
    assert proxy.sources[0].weight == pytest.approx(large.sources[0].weight, rel=0.01)


@pytest.mark.parametrize("budget", [{}, {"target_tokens": 50_000}])
def test_over_40_epochs_stop_the_run_unless_max_epochs_allows_them(project, budget):
    sources = [{"path": project.write("tiny.jsonl", texts(3, "tiny"))}, project.write("large.jsonl", texts(500))]
    error = project.error(*sources, **budget)
    assert "over `max_epochs` of 40" in error and not (project.out / "current").exists()
    assert "over `max_epochs` of 40" in tokenblend.plan(project.root / "blend.yaml").sources[0].error
    assert "over `max_epochs` of 40" in project.error(*sources, max_epochs=None, **budget)
    sources[0] |= yaml.safe_load(re.search(r"`(max_epochs: \d+)`", error)[1])
    assert 0 <= sources[0]["max_epochs"] - project.run(*sources, **budget).sources[0].epochs < 1


def test_redistribute_holds_a_source_to_40_epochs(project):
    sources = project.write("tiny.jsonl", texts(3, "tiny")), project.write("large.jsonl", texts(500))
    assert project.run(*sources, target_tokens=50_000, **CLAMP).sources[0].epochs == 40
