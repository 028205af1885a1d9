"""Installing from a wheel or a git URL."""

import json
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest

from support import ROOT


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed_outside_the_checkout_it_runs_a_blend(tmp_path, origin):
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
    found = json.loads(run("env/bin/tokenblend", "init", site / "tokenblend/blends/quickstart", "--json"))
    assert [source["kind"] for source in found["sources"]] == ["pairs", "text", "text"]
    result = json.loads(run("env/bin/tokenblend", "run", "blend.yaml", "--json"))
    held_out_tokens = sum(source["valid_tokens"] for source in result["sources"])
    assert result["tokens"] + held_out_tokens == sum(source["tokens"] for source in found["sources"])
    assert "is intact" in run("env/bin/tokenblend", "verify", "out/blend")
    if origin == "wheel":
        planned = json.loads(run("env/bin/tokenblend", "plan", "quickstart", "--json"))
        assert planned["output_dir"] == str(tmp_path / "out/quickstart")
