"""Read-only stores, stores that several users share, and homes that cannot be written."""

import json
import os
import stat

import pytest

from support import GPT2, expected_ids, read_prefix, texts
from support.users import COLLEAGUE, IS_ROOT, give_to_colleague, make_read_only, python_as_user
from tokenblend import plan
from tokenblend.fs.folder import Folder
from tokenblend.fs.leases import reserve
from tokenblend.tools.verify import verify

# Each argument is one command, so that they share a start-up. `prepare` is `run` without Prefect.
COMMANDS = """
import contextlib, io, json, sys
from support import run_steps
from tokenblend.cli.main import main
for command in map(str.split, sys.argv[1:]):
    with contextlib.redirect_stdout(out := io.StringIO()), contextlib.redirect_stderr(err := io.StringIO()):
        if command[0] == "prepare":
            result = run_steps(command[1])
            status = int(result.status != "complete")
            print(result.error or "", *(one.error or "" for one in result.sources), file=err)
            print(json.dumps([[one.chunks_tokenized, one.train] for one in result.sources]))
        else:
            status = main(command)
    print(json.dumps([status, out.getvalue(), err.getvalue()]))
"""


def _as_user(project, *commands, **options):
    done = python_as_user(COMMANDS, *commands, cwd=project.root, **options)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def _outputs(results):
    assert [status for status, _, _ in results] == [0] * len(results), [err for _, _, err in results]
    return [json.loads(out) if out.startswith(("{", "[")) else out for _, out, _ in results]


def test_only_a_groups_folder_overrides_the_umask(tmp_path):
    (tmp_path / "team").mkdir()
    (tmp_path / "team").chmod(0o2770)
    before = os.umask(0o077)
    try:
        for name in ("team", "mine"):
            Folder(str(tmp_path / name)).write("a/b", b"")
    finally:
        os.umask(before)
    modes = [stat.S_IMODE((tmp_path / name).stat().st_mode) for name in ("team/a", "team/a/b", "mine/a", "mine/a/b")]
    assert modes == [0o2770, 0o660, 0o700, 0o600]


@pytest.mark.slow
def test_plan_and_inspect_work_on_a_read_only_store(project):
    small, large = project.write("a.jsonl", texts(50)), project.write("b.jsonl", texts(4000, "b", words=300))
    project.run(small, output_dir="first")
    os.rename(project.root / "blend.yaml", project.root / "done.yaml")
    keys = {"decontaminate": [{"path": project.write("evals.jsonl", texts(2))}], "after": "first", "max_epochs": 1000}
    new = project.blend(project.write("c.jsonl", texts(99)), large, file="new.yaml", **keys)
    project.blend(small, file="bare.yaml", store="bare")
    (project.root / "bare").mkdir()
    reserve(Folder(str(project.store / "leases")), "gc-expired", -1)
    for store in (project.store, project.root / "bare"):
        make_read_only(store)
    before = sorted(project.store.rglob("*"))
    *looks, run = _as_user(
        project,
        *(f"plan {name}.yaml --json" for name in ("done", "new", "bare")),
        "inspect bare.yaml",
        "gc done.yaml",
        "prepare new.yaml",
    )
    done, planned, bare, shown, _ = _outputs(looks)
    assert done["sources"][0]["cached"] and "cannot be written" in done["warnings"][0]
    assert "doc 0 " in shown
    assert run[0] == 1 and "Permission denied" in run[2]
    assert sorted(project.store.rglob("*")) == before and not list((project.root / "bare").iterdir())
    for folder in (project.store, *filter(os.path.isdir, before)):
        folder.chmod(0o755)
    expected = [one.available_tokens for one in plan(new).sources]
    assert [one["available_tokens"] for one in planned["sources"]] == expected and bare["tokens"] == done["tokens"]


@pytest.mark.slow
@pytest.mark.skipif(not IS_ROOT, reason="only root can give files to another user")
def test_two_users_with_private_umasks_share_a_groups_store(project):
    store = project.root / "team"
    store.mkdir()
    store.chmod(0o2770)
    a, b = project.write("a.jsonl", texts(50)), project.write("b.jsonl", texts(60, "b"))
    keys = {"store": "team", "outputs": ["megatron", "llmc"]}
    project.blend(a, file="theirs.yaml", output_dir="theirs", **keys)
    project.blend(a, file="same.yaml", output_dir="mine", **keys)
    project.blend(a, b, file="more.yaml", output_dir="mine", **keys)
    _outputs(_as_user(project, "prepare theirs.yaml", umask=0o077))
    # What their killed run would leave.
    reserve(Folder(str(store / "leases")), "run-expired", -1)
    Folder(str(next(store.glob("chunks/*/*")))).write(".0-1.tmp", b"")
    give_to_colleague(store)
    give_to_colleague(project.root / "theirs")

    [same] = _outputs(_as_user(project, "prepare same.yaml", umask=0o077))
    assert same[0][0] == 0
    shard = next((project.root / "mine/current/llmc").glob("*.bin"))
    assert shard.stat().st_uid == COLLEAGUE  # a hard link, and no copy
    *results, refusal = _as_user(
        project,
        "prepare more.yaml",
        "gc more.yaml --delete --keep-versions 1 --json",
        f"gc more.yaml --delete --forget {project.root}/theirs",
    )
    more, collected = _outputs(results)
    assert [made for made, _ in more] == [0, 1] and read_prefix(more[1][1][0]) == expected_ids(texts(60, "b"))
    assert len(collected["forgotten"]) == 1 and "you may not write" in collected["warnings"][0]
    assert refusal[0] == 2 and "Ask its owner" in refusal[2]
    assert not list(store.rglob("*.tmp")) and not list(store.glob("leases/*"))
    assert [verify(str(project.root / name)).problems for name in ("theirs", "mine")] == [[], []]


@pytest.mark.slow
def test_a_home_that_cannot_be_written_is_named_before_the_work(project):
    project.blend(project.write("a.jsonl", texts(50)))
    project.write("hub.yaml", f"tokenizer: {GPT2}\noutput_dir: out\nsources: [{{path: a.jsonl}}]".encode())
    (project.root / "homes").mkdir(0o555)
    unset = dict.fromkeys(["PREFECT_HOME", "TOKENBLEND_CACHE", "XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE"], "")
    home = {"HOME": str(project.root / "homes/missing")}
    planned, run, serve, hub = _as_user(
        project, "plan blend.yaml", "run blend.yaml", "serve blend.yaml --port 0", "plan hub.yaml", env=unset | home
    )
    assert planned[0] == 0
    for status, out, err in (run, serve):
        assert status == 1 and "Set PREFECT_HOME to a folder of your own" in out + err
    assert hub[0] == 2 and "Set HF_HOME" in hub[2], hub[2]
    assert not (project.store / "chunks").exists()
