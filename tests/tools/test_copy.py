"""`copy`, and what works on a copy once the store, the inputs and the first place are gone."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

import tokenblend
from support import ROOT, SMOL, Project, ids_of, loopback, read_prefix, run_steps, texts
from support.loopback import ALWAYS
from tokenblend import BlendFileError
from tokenblend.cli.main import main
from tokenblend.limits import LIMITS
from tokenblend.tools.verify import verify

s3, only_loopback = loopback.s3, loopback.only_loopback
CHAT = [
    {"messages": [{"role": "user", "content": text}, {"role": "assistant", "content": "yes"}]} for text in texts(30)
]
TRACES = [
    "--step 2 --seq-length 32 --global-batch-size 4 --train-samples 100",
    "--source chat --document 1 --validation",
    "--export hf/train-00000.parquet --row 3",
    "--export llmq/train-000.bin --offset 500 --length 200",
]


@pytest.fixture
def command(capsys):
    """Run a command with --json, and give its object, or its stderr if it is to fail."""

    def command(*words, status=0):
        capsys.readouterr()
        assert main([*map(str, words), "--json"]) == status, capsys.readouterr().err
        printed = capsys.readouterr()
        return printed.err if status else json.loads(printed.out)

    return command


def publish(project):
    return project.run(
        project.write("in/web.jsonl", texts(200, "web")),
        {"path": project.write("in/chat.jsonl", CHAT), "content_field": "messages"},
        tokenizer=SMOL,
        target_tokens=6000,
        validation={"documents": 3},
        exclude=project.write("in/spikes.txt", b"0123456789abcdef\n"),
        outputs=["megatron", "hf", "llmq", "nanotron", "olmo_core"],
    )


@pytest.fixture(scope="module")
def published(tmp_path_factory, tokenizers):
    """An output folder that no test changes."""
    publish(project := Project(tmp_path_factory.mktemp("copy"), tokenizers))
    return project.out


def answers(command, folder):
    samples = [[*one["input_ids"], *one["labels"]] for one in tokenblend.load(folder, seq_length=500)]
    return [samples, command("inspect", folder), *(command("trace", folder, *flags.split()) for flags in TRACES)]


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_a_moved_copy_works_alone_and_can_be_copied_again(project, command, tmp_path):
    first = project.another("first")
    result = publish(first)
    before, documents = answers(command, first.out), [ids_of(source) for source in result.sources]
    copied = command("copy", first.out, tmp_path / "copy")
    assert (copied["version"], copied["kept_bytes"], copied["warnings"]) == (result.version, 0, [])
    assert not any(file.is_symlink() or file.stat().st_nlink > 1 for file in tmp_path.glob("copy/**/*.*"))
    shutil.rmtree(first.root)
    moved = (tmp_path / "copy").rename(tmp_path / "it's moved")
    files = contents(moved)

    assert answers(command, moved) == before
    verdict = command("verify", moved)
    assert (verdict["files"], verdict["outside_files"]) == (copied["files"], 0)
    arguments = command("args", moved)["trainer_arguments"]
    assert str(first.root) not in str(arguments) and f"{moved}/hf" in arguments["hf"]
    words = shlex.split(arguments["megatron"])
    assert words[0] == "--train-data-path" and words[1:5:2] == ["0.5", "0.5"] and words[5] == "--valid-data-path"
    assert [read_prefix(prefix) for prefix in words[2:5:2]] == documents
    assert [Path(prefix).name for prefix in words[2:5:2]] == [Path(one.train[0]).name for one in result.sources]
    assert not [name for name, data in files.items() if str(first.store).encode() in data]
    command("copy", moved, tmp_path / "again")
    assert contents(tmp_path / "again") == contents(moved) == files


def test_rows_that_the_run_skipped_are_counted_for_the_copy(project, command, small_chunks, tmp_path, monkeypatch):
    source = project.source(path := project.write("a.jsonl", texts(1500)), target_tokens=1500, sampling="quick")
    command("copy", project.out, tmp_path / "counted")
    monkeypatch.setattr(LIMITS, "counted_input_bytes", 0)
    assert "add --count-rows" in command("copy", project.out, tmp_path / "later")["warnings"][0]
    assert not command("copy", project.out, tmp_path / "later", "--count-rows")["warnings"]
    assert contents(tmp_path / "later") == contents(tmp_path / "counted")
    Path(path).unlink()
    assert "cannot be counted" in command("copy", project.out, tmp_path / "late", "--count-rows")["warnings"][0]
    command("copy", project.out, tmp_path / "counted")  # a repair keeps the counts
    assert contents(tmp_path / "later") == contents(tmp_path / "counted")

    def traced(folder, number):
        return command("trace", tmp_path / folder, "--source", "a", "--document", number)["samples"][0]["documents"][0]

    assert traced("late", source.documents - 1)["row"] is None
    for number in range(0, source.documents, 4):
        assert (found := traced("counted", number))["row"] == int(found["text"].split()[1]) + 1


def test_damage_is_never_copied_and_a_second_try_repairs(published, command, tmp_path):
    command("copy", published, good := tmp_path / "good")
    bad = shutil.copytree(good, tmp_path / "bad")
    file = next(bad.rglob("train*.mask"))
    file.write_bytes(file.read_bytes()[::-1])
    error = command("verify", bad, status=1)
    assert f"{file} fails its checksum" in error and "`tokenblend copy` from the original" in error
    assert f"{file} fails its checksum" in command("copy", bad, tmp_path / "next", status=1)
    for name in ("verify", "args", "inspect"):
        assert "unfinished" in command(name, tmp_path / "next", status=1)
    assert command("copy", published, bad)["sent_bytes"] == file.stat().st_size
    command("copy", bad, tmp_path / "next")
    assert contents(tmp_path / "next") == contents(good)
    file.write_bytes(b"cut")
    assert f"{file} has 3 bytes" in command("args", bad, status=1)


def test_nothing_is_written_over(published, project, command, tmp_path):
    command("copy", published, copy := tmp_path / "copy")
    before, blend = contents(copy), project.blend(project.write("a.jsonl", texts(5)))
    run_steps(blend)
    assert "holds a copy of version" in command("copy", project.out, copy, status=2)
    assert "is not empty" in command("copy", published, project.out, status=2)
    assert "is a file" in command("copy", published, blend, status=2)
    with pytest.raises(BlendFileError, match="a run would write over it"):
        run_steps(blend, output_dir=copy)
    with pytest.raises(BlendFileError, match="is no store"):
        run_steps(blend, store=copy / "data")
    assert "is no store" in command("gc", "--store", copy / "data", "--delete", status=2)
    assert command("copy", copy, copy)["sent_bytes"] == 0 and contents(copy) == before


def test_a_plain_copy_is_told_that_its_tokens_lie_outside(project, command, tmp_path, capsys):
    result = project.run(project.write("a.jsonl", texts(200)))
    assert command("args", project.out)["trainer_arguments"] == result.trainer_arguments
    assert command("args", project.out / "current") == command("args", project.out)
    assert not command("args", project.out)["warnings"]
    plain = shutil.copytree(project.out, tmp_path / "plain", symlinks=True)
    pair = sum(Path(result.sources[0].train[0] + suffix).stat().st_size for suffix in (".bin", ".idx"))
    assert command("verify", plain)["outside_bytes"] == pair
    assert (
        main(["verify", str(plain)]) == 0
        and f"outside this folder. Its store is {project.store}" in capsys.readouterr().out
    )
    assert "did not come with it" in command("args", plain)["warnings"][0]
    (plain / "current").unlink()  # as after `rsync -r`
    assert f"{plain}/versions/{result.version}/" in command("args", plain)["trainer_arguments"]["megatron"]
    shutil.rmtree(project.store)
    for name in ("verify", "args"):
        assert "The tokens lie outside this folder, and are missing" in command(name, plain, status=1)


def test_publishing_into_a_folder_whose_links_were_followed_loses_nothing(project, tmp_path):
    old = project.run(path := project.write("a.jsonl", texts(20)))
    followed = shutil.copytree(project.out, tmp_path / "followed")
    (followed / "current/notes.txt").write_text("mine")
    before = contents(followed / "current")
    new = project.run(path, target_tokens=100, output_dir=str(followed))
    assert verify(str(followed)).version == new.version != old.version and not verify(str(followed)).problems
    assert contents(followed / ".set-aside/current-1") == before


def in_stages(project, *names, **keys):
    """`math` has weight 0 in the first stage, and so only validation."""
    sources = [
        project.write("web.jsonl", texts(300)),
        {"path": project.write("math.jsonl", texts(90, "m")), "weight": 0},
    ]
    stages = [{"name": name, "target_tokens": 3200, "weights": {"math": n}} for n, name in enumerate(names)]
    trainer = {"seq_length": 32, "global_batch_size": 4}
    return project.run(*sources, stages=stages, validation={"documents": 3}, trainer=trainer, **keys)


def test_every_stage_travels_and_each_can_go_on_alone(project, command, tmp_path):
    first = project.another("first")
    result = in_stages(first, "main", "anneal", outputs=["megatron", "llmc"])
    printed = [{"name": stage.name, "trainer_arguments": stage.trainer_arguments} for stage in result.stages]
    assert command("args", first.out)["stages"] == printed and command("verify", first.out)["outside_files"]
    assert command("args", first.out / "stages/main")["trainer_arguments"] == printed[0]["trainer_arguments"]

    def stage_answers(folder):
        traces = (TRACES[0], "--source math --document 0 --validation", "--export blend_train_000001.bin --offset 99")
        return [
            [list(one["input_ids"]) for one in tokenblend.load(folder, seq_length=32)],
            command("inspect", folder),
            *(command("trace", folder, *flags.split()) for flags in traces),
        ]

    before = {name: stage_answers(first.out / "stages" / name) for name in ("main", "anneal")}
    command("copy", first.out, tmp_path / "copy")
    shutil.rmtree(first.root)
    command("copy", (tmp_path / "copy").rename(tmp_path / "moved"), copy := tmp_path / "again")
    shutil.rmtree(tmp_path / "moved")
    verdict = command("verify", copy)
    assert (verdict["version"], verdict["stages"], verdict["outside_files"]) == (result.version, list(before), 0)
    assert {name: stage_answers(copy / "stages" / name) for name in before} == before
    names = [one["name"] for one in command("inspect", copy)["datasets"]]
    assert {"main: math (valid)", "anneal: math (train)"} <= set(names) and "main: math (train)" not in names
    for stage in command("args", copy)["stages"]:
        megatron = stage["trainer_arguments"]["megatron"]
        assert f"{copy}/stages/{stage['name']}/data/" in megatron and megatron.endswith("transition-iterations 25")
    assert "has stages" in command("trace", copy, "--source", "web", "--document", 0, status=1)
    whole_run = ["trace", copy, "--global-batch-size", 4, "--train-samples", 200, "--step"]
    assert command(*whole_run, 2) == before["main"][2] and command(*whole_run, 27) == before["anneal"][2]
    assert command(*whole_run, 25)["version"] != command(*whole_run, 26)["version"]
    moved = command(*whole_run, 27, "--phase-transition-iterations", 30)
    assert (moved["samples"][0]["sample"], moved["megatron"]["train_samples"]) == (104, 120)
    assert "has 2 stages" in command(*whole_run, 2, "--phase-transition-iterations", "10,20", status=2)

    next(copy.glob("stages/main/data/merged/web/*/*/train*.bin")).write_bytes(b"")
    assert "stages/main/data/merged/web" in command("verify", copy, status=1)
    alone = (copy / "stages/anneal").rename(tmp_path / "alone")
    assert (
        stage_answers(alone) == before["anneal"]
        and "phase flags are left out" in command("args", alone)["warnings"][-1]
    )
    assert "stages/anneal does not hold" in command("verify", copy, status=1)


def test_stages_that_became_folders_are_set_aside_too(project, tmp_path):
    in_stages(project, "main", "anneal")
    followed = shutil.copytree(project.out, tmp_path / "followed")
    assert not verify(str(followed)).problems
    before = {name: contents(followed / "stages" / name) for name in ("main", "anneal")}
    new = in_stages(project, "main", "cool", output_dir=str(followed))
    verdict = verify(str(followed))
    assert (verdict.version, verdict.stages, verdict.problems) == (new.version, ["main", "cool"], [])
    assert {name: contents(followed / f"stages/.set-aside/{name}-1") for name in before} == before
    (followed / "stages/cool").unlink()
    (followed / "stages/cool").symlink_to("main")
    assert "does not lead to the current version's stage" in verify(str(followed)).problems[0]


def test_a_released_version_can_be_copied(command, tmp_path):
    root = shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path / "old", symlinks=True)
    for file in (root / "blend/manifest.json", root / "blend/current/manifest.json"):
        file.write_text(file.read_text().replace("/tmp/tokenblend-fixture", str(root)))
    before = command("inspect", root / "blend")
    copy = tmp_path / "copy"
    assert "`trace` will not work" in command("copy", root / "blend", copy)["warnings"][0]
    shutil.rmtree(root)
    assert command("inspect", copy) == before and not command("verify", copy)["outside_files"]
    assert f"{copy}/data/merged/" in command("args", copy)["trainer_arguments"]["megatron"]


@pytest.mark.slow
def test_through_s3_with_an_interruption(published, command, s3, tmp_path):
    from torch.utils.data import DataLoader

    url = "s3://bucket/copy"
    fault = s3.fail(r"PUT .*valid.*\.mask", 503, ALWAYS)
    assert "Cannot reach" in command("copy", published, url, status=1)
    assert "unfinished" in command("verify", url, status=1)
    fault.times, arrived = 0, set(s3.urls(url))
    s3.calls.clear()
    assert command("copy", published, url)["kept_bytes"]
    assert {f"s3:/{call.line[4:]}" for call in s3.matching("^PUT")} & arrived == {f"{url}/tokenblend-copy.json"}
    assert answers(command, url) == answers(command, published) and not command("verify", url)["outside_files"]
    assert f" {url}/data/merged/" in command("args", url)["trainer_arguments"]["megatron"]
    forked = DataLoader(tokenblend.load(url, seq_length=1000), None, num_workers=1, multiprocessing_context="fork")
    assert [one["labels"].tolist() for one in forked] == [
        one["labels"].tolist() for one in tokenblend.load(published, seq_length=1000)
    ]
    command("copy", url, tmp_path / "back")
    command("copy", published, tmp_path / "direct")
    assert contents(tmp_path / "back") == contents(tmp_path / "direct")
