"""The shape of the package: imports one way, a small public surface, docs that match it, and installs that work."""

import ast
import json
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest

import tokenblend
from support import ROOT
from tokenblend.cli.arguments import build_parser
from tokenblend.spec import model

PACKAGE = ROOT / "src/tokenblend"
LAYERS = {"cli": 3, "flows": 2, "tasks": 1}


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_go_from_cli_to_flows_to_tasks_to_the_engine():
    engine = [file for file in PACKAGE.rglob("*.py") if file.relative_to(PACKAGE).parts[0] not in LAYERS]
    levels = dict.fromkeys(engine, 0) | {
        file: level for name, level in LAYERS.items() for file in (ROOT / name).glob("*.py")
    }
    upward = {
        (file.name, name)
        for file, level in levels.items()
        for name in imports_of(file)
        if (name.startswith("tokenblend.") and LAYERS.get(name.split(".")[1], 0) > level)
        or (name.startswith("prefect") and not level)
    }
    assert upward == {("__init__.py", "tokenblend.flows.launch.prepare")}


def test_the_public_names():
    names = "BlendFailed BlendFileError BlendPlan BlendResult SourcePlan SourceResult TokenblendError plan prepare"
    assert " ".join(name for name in tokenblend.__all__ if callable(getattr(tokenblend, name))) == names


def test_the_json_schema_is_current():
    """`make schema` writes it."""
    assert json.loads((ROOT / "docs/blend.schema.json").read_text()) == model.Blend.model_json_schema()


def test_the_docs_name_every_key_and_flag_and_their_links_lead_somewhere():
    sections = [one for one in vars(model).values() if isinstance(one, type) and issubclass(one, model.Section)]
    reference, commands = ((ROOT / f"docs/{page}.md").read_text() for page in ("blend-file", "commands"))
    assert not {
        key for section in sections for key in section.model_fields if not re.search(rf"`[{{\w.]*\b{key}\b", reference)
    }
    parsers = build_parser()._subparsers._group_actions[0].choices.values()
    assert not {
        flag for parser in parsers for flag in re.findall(r"--[a-z-]+", parser.format_usage()) if flag not in commands
    }
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        assert not [
            link
            for link in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
            if not (page.parent / link).exists()
        ]


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed_outside_the_checkout_it_runs_the_quickstart(tmp_path, origin):
    def run(*command, cwd=tmp_path):
        done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    copy = tmp_path / "copy"
    for name in ("src", "cli", "flows", "tasks", "blends"):
        shutil.copytree(
            ROOT / name, copy / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__", "*.egg-info")
        )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    if origin == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", copy)
        [what] = tmp_path.glob("*.whl")
        assert {name.split("/")[0].split("-")[0] for name in zipfile.ZipFile(what).namelist()} == {"tokenblend"}
    else:
        for arguments in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-m", "Copy"],
        ):
            run("git", *arguments, cwd=copy)
        what = f"git+file://{copy}"
    run(sys.executable, "-m", "venv", "--without-pip", "env")
    run(sys.executable, "-m", "pip", "--python", "env/bin/python", "install", "--no-deps", what)
    shutil.rmtree(copy)
    # The dependencies come from this environment. Its own .pth files, and with them the checkout, do not.
    [site] = tmp_path.glob("env/lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert run("env/bin/python", "-c", "import tokenblend; print(tokenblend.__file__)").startswith(str(site))
    result = json.loads(run("env/bin/tokenblend", "run", "quickstart", "--json"))
    assert result["tokens"] >= 20_000 and result["output_dir"] == str(tmp_path / "out/quickstart")
    assert "is intact" in run("env/bin/tokenblend", "verify", "out/quickstart")
