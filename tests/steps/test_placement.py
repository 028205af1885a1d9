"""What a run makes of the store and the output folder that it finds."""

import os
import re

import fsspec
import pytest

import tokenblend
from support import run_steps, sweep_steps, texts
from tokenblend.cli.main import main
from tokenblend.tools.verify import verify


def variant(project, keys):
    return project.write("variants/v.yaml", f"extends: ../blend.yaml\n{keys}".encode())


def test_a_variant_is_told_when_it_would_start_a_store(project):
    def warnings(keys):
        return tokenblend.plan(variant(project, keys)).warnings

    project.run(project.write("a.jsonl", texts(60)))
    [warning] = warnings("output_dir: out")
    assert f"starts an empty store, {project.root}/variants/tokenblend-store," in warning
    assert f"add `store: {project.store}`" in warning and warnings("output_dir: out") == [warning]
    assert not warnings("output_dir: ../other") and not warnings("output_dir: out\nstore: ../tokenblend-store")


def test_a_variant_that_inherits_the_output_folder_stops_and_both_fixes_work(project, capsys):
    base = project.run(project.write("a.jsonl", texts(60)))
    assert main(["run", variant(project, "target_tokens: 500")]) == 2
    assert project.manifest()["version"] == base.version
    apart, replacing = re.findall("`(output_dir: .+?)`", capsys.readouterr().err)
    assert run_steps(variant(project, f"target_tokens: 500\n{apart}")).output_dir == f"{project.out}-v"
    assert run_steps(variant(project, "target_tokens: 500"), output_dir=str(project.root / "given")).version
    assert project.manifest()["version"] == base.version
    result = run_steps(variant(project, f"target_tokens: 3000\n{replacing}"))
    assert project.manifest()["version"] == result.version != base.version and not result.warnings


def test_a_sweep_of_a_variant_and_a_variant_of_a_shipped_blend_may_inherit_it(project, monkeypatch):
    project.blend(*(project.write(f"{name}.jsonl", texts(200, name)) for name in "ab"))
    assert len(sweep_steps(variant(project, "target_tokens: 3000"), variants=2).variants) == 2
    monkeypatch.chdir(project.root)
    source = "{name: tiny-shakespeare, path: a.jsonl, content_field: text, validation: {documents: 60}}"
    keys = f"tokenizer: {project.tokenizers.folder()}\nstore: {project.store}\nsources: [{source}]"
    result = run_steps(project.write("mine.yaml", f"extends: tiny-shakespeare\n{keys}".encode()))
    assert (result.status, result.output_dir) == ("complete", f"{project.out}/tiny-shakespeare")


@pytest.mark.parametrize("kind", ["file", "link that leads nowhere"])
@pytest.mark.parametrize(
    ("in_the_way", "keys"),
    [
        ("place", {"output_dir": "place"}),
        ("place", {"output_dir": "place/deeper/out"}),
        ("place", {"output_dir": "place/deeper/out", "store": "tokenblend-store"}),
        ("place", {"store": "place"}),
        ("place", {"store": "place/store"}),
        ("out/versions", {}),
        ("out/stages", {"stages": [{"name": "main", "target_tokens": 100}]}),
    ],
)
def test_what_is_in_the_way_of_a_folder_is_found_before_any_work(project, capsys, kind, in_the_way, keys):
    blend, path = project.blend(project.write("a.jsonl", texts(20)), **keys), project.root / in_the_way
    path.parent.mkdir(exist_ok=True)
    path.write_text("mine") if kind == "file" else path.symlink_to("unmounted")
    for command in ("run", "plan"):
        assert main([command, blend]) == 2
        assert re.search(f"{path} is a {kind}, .* choose another `(output_dir|store)`", capsys.readouterr().err)
    assert not list(project.root.rglob("chunks"))
    assert path.read_text() == "mine" if kind == "file" else os.readlink(path) == "unmounted"


@pytest.mark.parametrize("name", ["report.html", "manifest.json"])
def test_a_folder_in_the_way_of_a_file_is_found_before_any_work(project, capsys, name):
    project.write(f"out/{name}/mine", b"notes")
    assert main(["run", project.blend(project.write("a.jsonl", texts(20)))]) == 2
    assert re.search(f"{project.out}/{name} is a folder, .* Move the folder away", capsys.readouterr().err)
    assert not list(project.root.rglob("chunks"))


def test_a_link_to_a_folder_serves_as_one(project):
    (project.root / "disk").mkdir()
    project.out.symlink_to("disk")
    assert project.run(project.write("a.jsonl", texts(20))).version == project.manifest()["version"]


@pytest.mark.parametrize("is_first_run", [True, False])
@pytest.mark.parametrize("kind", ["file", "link", "link to another blend"])
def test_the_users_own_current_is_set_aside(project, caplog, kind, is_first_run):
    data, current, content = project.write("a.jsonl", texts(60)), project.out / "current", b"\xff\0notes" * 1000
    other = project.run(data, output_dir="other", seed=3)
    if not is_first_run:
        project.run(data)
        current.unlink()
    project.write("out/config.yaml", b"lr: 3e-4")
    if kind == "file":
        current.write_bytes(content)
    else:
        current.symlink_to(project.write("notes", content) if kind == "link" else f"../other/versions/{other.version}")
    leads_to = current.resolve()
    result = project.run(data)
    kept = project.out / ".set-aside/current-1"
    assert kept.read_bytes() == content if kind == "file" else kept.resolve() == leads_to
    assert f"It is kept as {kept}" in caplog.text and not result.changes
    assert (project.out / "config.yaml.before-tokenblend").read_bytes() == b"lr: 3e-4"
    assert os.readlink(current) == f"versions/{result.version}" and not verify(str(project.out)).problems


def test_what_was_set_aside_once_is_not_written_over(project):
    data = project.write("a.jsonl", texts(60))
    for number in (1, 2):
        project.write("out/config.yaml", b"mine %d" % number)
        (project.out / "current").unlink(missing_ok=True)
        project.write("out/current", b"note %d" % number)
        project.run(data)
    assert [file.read_bytes() for file in sorted(project.out.glob("config.yaml.*"))] == [b"mine 1", b"mine 2"]
    assert [file.read_bytes() for file in sorted(project.out.glob(".set-aside/*"))] == [b"note 1", b"note 2"]


def test_an_object_named_current_is_set_aside(project):
    memory, out = fsspec.filesystem("memory"), f"memory://{project.root.name}/out"
    memory.pipe_file(f"{out}/current", b"\xff mine")
    result = project.run(project.write("a.jsonl", texts(60)), output_dir=out, store=str(project.store))
    assert memory.cat_file(f"{out}/.set-aside/current-1") == b"\xff mine"
    assert memory.cat_file(f"{out}/current") == f"versions/{result.version}".encode()
