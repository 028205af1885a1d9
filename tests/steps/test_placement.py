"""What a run says of the store and the output folder that it finds."""

import os

import tokenblend
from support import run_steps, texts


def test_a_variant_is_told_when_it_would_start_a_store_or_replace_its_base(project):
    def warnings(keys):
        variant = project.write("variants/v.yaml", f"extends: ../blend.yaml\n{keys}".encode())
        return tokenblend.plan(variant).warnings

    project.run(project.write("a.jsonl", texts(20)))
    [warning] = warnings("output_dir: out")
    assert f"starts an empty store, {project.root}/variants/tokenblend-store," in warning
    assert f"add `store: {project.store}`" in warning and warnings("output_dir: out") == [warning]
    assert not warnings("output_dir: ../other") and not warnings("output_dir: out\nstore: ../tokenblend-store")
    [warning] = warnings("seed: 1")
    assert (
        "replaces the other's `current`" in warning and warning in run_steps(project.root / "variants/v.yaml").warnings
    )


def test_a_source_that_has_shrunk_is_warned_of(project):
    files = [project.write(f"news/{day}.jsonl", texts(20, f"day{day}")) for day in range(4)]
    assert not any("shrunk" in warning for warning in project.run("news").warnings)
    for file in files[2:]:
        os.unlink(file)
    [warning] = [warning for warning in project.run("news").warnings if "shrunk" in warning]
    assert warning.startswith("news has shrunk since the last version: from 4 files") and "to 2 files" in warning


def test_a_variant_is_told_when_it_undoes_its_bases_exclusions(project):
    def warnings(ids):
        variant = project.write("v.yaml", f"extends: blend.yaml\noutput_dir: other\nexclude: [{ids}]".encode())
        return tokenblend.plan(variant).warnings

    project.blend(project.write("a.jsonl", texts(20)), exclude=["a" * 16])
    assert "`exclude` replaces that of" in warnings("b" * 16)[0] and not warnings(f"{'b' * 16}, {'a' * 16}")
