"""Installing from a wheel or a git URL: the whole tool, and the light build."""

import functools
import json
import pickle
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import distribution, packages_distributions

import grimp
import numpy as np
import pytest
from packaging.utils import canonicalize_name

import tokenblend
from support import ROOT, texts
from support import models as tiny

models = tiny.models


def _run(*command, cwd, status=0):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done.stderr if status else done.stdout


def _checkout(copy):
    """Copy what the packages are built from, as a git repository."""
    built = shutil.ignore_patterns("__pycache__", "*.egg-info", "build")
    for name in ("src", "cli", "flows", "tasks", "blends", "light"):
        shutil.copytree(ROOT / name, copy / name, symlinks=True, ignore=built)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    for arguments in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-m", "Copy"],
    ):
        _run("git", *arguments, cwd=copy)
    return copy


def test_installed_outside_the_checkout_it_runs_a_blend(tmp_path):
    """An install from a git URL builds this same wheel."""
    run, copy = functools.partial(_run, cwd=tmp_path), _checkout(tmp_path / "copy")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", f"git+file://{copy}")
    [wheel] = tmp_path.glob("*.whl")
    assert {name.split("/")[0].split("-")[0] for name in zipfile.ZipFile(wheel).namelist()} == {"tokenblend"}
    run(sys.executable, "-m", "venv", "--without-pip", "env")
    run(sys.executable, "-m", "pip", "--python", "env/bin/python", "install", "--no-deps", wheel)
    shutil.rmtree(copy)
    # The dependencies come from this environment. Its own .pth files, and with them the checkout, do not.
    [site] = tmp_path.glob("env/lib/*/site-packages")
    (site / "dependencies.pth").write_text(str(distribution("numpy").locate_file("")))
    assert run("env/bin/python", "-c", "import tokenblend; print(tokenblend.__file__)").startswith(str(site))
    found = json.loads(run("env/bin/tokenblend", "init", site / "tokenblend/blends/quickstart", "--json"))
    assert [source["kind"] for source in found["sources"]] == ["pairs", "text", "text"]
    result = json.loads(run("env/bin/tokenblend", "run", "blend.yaml", "--json"))
    held_out_tokens = sum(source["valid_tokens"] for source in result["sources"])
    assert result["tokens"] + held_out_tokens == sum(source["tokens"] for source in found["sources"])
    assert "is intact" in run("env/bin/tokenblend", "verify", "out/blend")
    planned = json.loads(run("env/bin/tokenblend", "plan", "quickstart", "--json"))
    assert planned["output_dir"] == str(tmp_path / "out/quickstart")


def _by_name(requirements):
    return {canonicalize_name(re.match(r"[\w.-]+", one)[0]): one for one in requirements}


def test_the_light_build_asks_for_what_reading_can_import_and_no_more():
    whole, light = (tomllib.loads((ROOT / f"{at}/pyproject.toml").read_text())["project"] for at in (".", "light"))
    assert (light["version"], light["requires-python"]) == (whole["version"] + "+light", whole["requires-python"])
    assert light["optional-dependencies"].items() <= whole["optional-dependencies"].items()
    asked = _by_name(light["dependencies"])
    # Trainers' images often hold NumPy 1.
    assert {name for name, one in asked.items() if one not in whole["dependencies"]} == {"numpy"}
    graph = grimp.build_graph("tokenblend", include_external_packages=True, cache_dir=None)
    readers = ("tokenblend.tools.load", "tokenblend.tools.distillation_loss")
    imported = {module.partition(".")[0] for reader in readers for module in graph.find_upstream_modules(reader)}
    imported -= {*sys.stdlib_module_names, "compression", "tokenblend", "torch"}  # the trainer brings torch
    providers = {module: set(_by_name(names)) for module, names in packages_distributions().items()}
    assert not [module for module in imported if providers[module].isdisjoint(asked)]
    assert asked.keys() <= set().union(*(providers[module] for module in imported))


_READ = """
import pickle, sys, tokenblend
from tokenblend import *
samples = [*tokenblend.load("out", seq_length=48), *tokenblend.load("out", "valid", seq_length=48)]
sys.path.append("trainer")
import torch
loss = tokenblend.distillation_loss(torch.zeros(48, 50257), samples[0]).item()
pickle.dump((samples, loss), open("read.pickle", "wb"))
"""


def test_the_light_build_reads_a_blend_in_a_small_environment_and_says_what_the_rest_needs(project, models):
    import torch

    keys = {"teacher": {"model": models.folder(), "top_k": 8}, "trainer": {"seq_length": 48}}
    pairs = {"path": project.write("b.jsonl", [{"q": "Why?", "a": "So."}]), "prompt_field": "q", "response_field": "a"}
    web = {"path": project.write("a.jsonl", texts(9)), "validation": {"documents": 2}}
    project.run(web | {"weight": None}, pairs | {"weight": None}, **keys)
    run, copy = functools.partial(_run, cwd=project.root), _checkout(project.root / "copy")
    run(sys.executable, "-m", "venv", "--without-pip", "env")
    install = [sys.executable, "-m", "uv", "pip", "install", "--python", "env/bin/python"]
    # The oldest versions that it allows, as a trainer may hold. All other tests read with the newest.
    run(*install, "--resolution", "lowest-direct", "--only-binary", ":all:", "-r", copy / "light/pyproject.toml")
    run(*install, f"git+file://{copy}#subdirectory=light")
    shutil.rmtree(copy)
    assert sum(file.stat().st_size for file in project.root.glob("env/lib/**/*")) < 120e6
    # The trainer's part is this environment's torch, with only what that imports.
    (project.root / "trainer").mkdir()
    for name in ("torch", "torchgen", *(["nvidia"] if torch.version.cuda else [])):
        (project.root / "trainer" / name).symlink_to(distribution("torch").locate_file(name))

    run("env/bin/python", "-c", _READ)
    samples, loss = pickle.loads((project.root / "read.pickle").read_bytes())
    expected = [sample for split in ("train", "valid") for sample in tokenblend.load(project.out, split, seq_length=48)]
    np.testing.assert_equal(samples, expected)
    assert loss == pytest.approx(tokenblend.distillation_loss(torch.zeros(48, 50257), expected[0]).item()) and loss > 0
    for command in (
        ["env/bin/tokenblend", "run", "blend.yaml"],
        ["env/bin/python", "-m", "tokenblend", "--help"],
        ["env/bin/python", "-c", "import tokenblend; tokenblend.prepare('blend.yaml', workers=1)"],
    ):
        assert "needs the whole tool" in (said := run(*command, status=1)) and "`pip install .`" in said
