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
