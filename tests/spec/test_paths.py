"""`..` after a symbolic link leads where the operating system goes."""

import itertools
import os

import pytest
import yaml

from support import run_steps, texts_of
from tokenblend.cli.arguments import as_location
from tokenblend.errors import BlendFileError
from tokenblend.spec.loading import load_spec, nearby, normalized
from tokenblend.tools.init.draft import init


@pytest.fixture
def far(tmp_path):
    """The parent of the folder that `link` leads to."""
    (tmp_path / "far/configs/inner").mkdir(parents=True)
    (tmp_path / "link").symlink_to("far/configs")
    (tmp_path / "far/configs/link").symlink_to(tmp_path / "far")
    return tmp_path / "far"


def test_every_path_that_exists_stays_the_same_folder(tmp_path, far):
    paths = [
        f"{tmp_path}/{'/'.join(parts)}" for parts in itertools.product(["link", "inner", "..", ".", "far"], repeat=4)
    ]
    there = list(filter(os.path.exists, paths))
    assert len(there) > 50
    for path in there:
        assert os.path.samefile(path, normalized(path)) and ".." not in normalized(path)
    assert normalized(f"{tmp_path}/link/inner/../new/../a") == f"{tmp_path}/link/a"
    assert (nearby(f"{tmp_path}/a", f"{tmp_path}/link"), nearby(f"{tmp_path}/a", str(far))) == (None, "../a")
    with pytest.raises(BlendFileError, match="follows a wildcard"):
        normalized(f"{tmp_path}/*/../a")


def test_every_path_of_a_blend_file_and_of_the_command_line(tmp_path, far, monkeypatch):
    (far / "base.yaml").write_text("seed: 7")
    keys = {key: f"../{key}" for key in ("tokenizer", "output_dir", "store", "exclude", "after", "chat_template")}
    sources = [{"path": "../*.jsonl", "validation": {"path": "../valid"}}, {"hf_dataset": "../dataset"}]
    more = {"extends": "../base.yaml", "sources": sources, "decontaminate": [{"path": "../test"}]}
    (far / "configs/blend.yaml").write_text(yaml.safe_dump(keys | more))
    monkeypatch.chdir(tmp_path)
    blend = load_spec("link/blend.yaml").blend
    assert {key: getattr(blend, key) for key in keys} == {key: f"{far}/{key}" for key in keys} | {
        "after": [f"{far}/after"]
    }
    files, dataset = blend.sources
    found = [*files.path, *files.validation.path, dataset.hf_dataset, *blend.decontaminate[0].path]
    assert (found, blend.seed) == ([f"{far}/{name}" for name in ("*.jsonl", "valid", "dataset", "test")], 7)
    spec = load_spec("link/../configs/blend.yaml", {"output_dir": "link/../a", "store": "link/../b"})
    assert [spec.blend.output_dir, spec.store, as_location("link/../c")] == [f"{far}/{name}" for name in "abc"]


def test_init_writes_a_path_that_leads_back_to_the_data(project, far):
    project.write("far/data.jsonl", ["a stranger"])
    drafted = init(
        [project.write("data.jsonl", ["mine"])], f"{project.root}/link/new.yaml", project.tokenizers.folder()
    )
    project.tokenizers.seed(project.store)
    assert texts_of(run_steps(drafted.file, store=str(project.store)).sources[0]) == ["mine"]
