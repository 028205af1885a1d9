"""`run --locked`: a version is made again with the same bytes, or the run names the files that are gone or changed."""

import gzip
import io
import json
import os
import shutil
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest

from support import (
    EOS,
    SMOL,
    digest,
    expected_ids,
    jsonl,
    locked_steps,
    loopback,
    loopback_hub,
    rewrite_record,
    run_steps,
    sweep_steps,
    texts,
    texts_of,
)
from support.loopback import parquet, readme
from tokenblend import BlendFileError
from tokenblend.cli.main import main
from tokenblend.documents.kinds.kind import ids_of
from tokenblend.errors import DataError
from tokenblend.fs.checksums import sum_of_bytes
from tokenblend.tools.copy import copy

s3, web, hub, only_loopback = loopback.s3, loopback.web, loopback_hub.hub, loopback.only_loopback

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant: ' if add_generation_prompt }}"
)
CHATS = [{"messages": [{"role": "user", "content": t}, {"role": "assistant", "content": t[::-1]}]} for t in texts(30)]
SECRET = "s3cr3t-never-shown"


@pytest.fixture
def data(project):
    for number in range(3):
        project.write(f"web/{number}.jsonl", texts(40, f"web{number}"))
    project.write("code/a.jsonl.gz", gzip.compress(jsonl(texts(60, "code"))))
    return [{"path": "web", "weight": None}, {"path": "code", "weight": None}]


def grow(project):
    project.write("web/00.jsonl", texts(150, "new"))
    project.write("code/b.jsonl", texts(10, "more"))


def again(project, version=None, blend=None, name="again"):
    """Make a version again in a new folder, with an empty store."""
    root = project.root / name
    return locked_steps(version or project.out, blend, output_dir=root / "out", store=root / "store")


def assert_same(result, first):
    assert result.status == "complete", errors_of(result)
    assert (digest(result), result.content_id) == (digest(first), first.content_id)
    assert [one.weight for one in result.sources] == [one.weight for one in first.sources]


def errors_of(result):
    return "\n".join(filter(None, [result.error, *(source.error for source in result.sources)]))


def edit_in_place(path):
    Path(path).write_bytes(Path(path).read_bytes().replace(b"river", b"rover"))


@pytest.mark.parametrize("sampling", ["spread", pytest.param("quick", marks=pytest.mark.slow)])
def test_the_same_bytes_after_the_folders_have_grown(project, data, small_chunks, sampling):
    first = project.run(*data, target_tokens=3000, sampling=sampling, validation={"documents": 3}, outputs=["llmc"])
    version = project.out / "versions" / first.version
    grow(project)
    assert run_steps(project.root / "blend.yaml").content_id != first.content_id
    assert_same(again(project, version), first)
    shards = [sorted(folder.glob("llmc/*")) for folder in (version, project.root / "again/out/current")]
    assert shards[0] and [one.read_bytes() for one in shards[0]] == [one.read_bytes() for one in shards[1]]
    assert_same(again(project, project.root / "again/out", name="third"), first)
    back = locked_steps(version)
    assert (back.version, back.changed, back.store) == (first.version, True, first.store)
    assert [source.status for source in back.sources] == ["cached"] * 2


def test_only_the_files_of_a_shard_must_come_out_the_same(project, data):
    first, manifest = project.run(*data, outputs=["llmc"]), project.manifest()
    [shard] = manifest["exports"]["llmc"]["shards"]
    del shard["spacing"]
    rewrite_record(project.out / "current/manifest.json", manifest)
    assert_same(again(project), first)


def test_validation_benchmarks_exclusions_and_templates_are_those_of_then(project):
    rows = texts(40, words=60)
    project.write("a.jsonl", rows)
    project.write("held/a.jsonl", texts(5, "held"))
    project.write("evals/a.jsonl", rows[:2])
    project.write("chat.jsonl", CHATS)
    project.write("chat.jinja", TEMPLATE.encode())
    sources = (
        {"path": "a.jsonl", "validation": {"path": "held"}},
        {"path": "chat.jsonl", "content_field": "messages", "chat_template": "chat.jinja"},
    )
    keys = {"decontaminate": [{"path": "evals"}], "exclude": "spikes.txt"}
    project.write("spikes.txt", f"{ids_of([rows[5]])[0]:016x}".encode())
    first = project.run(*sources, **keys)
    assert first.sources[0].dropped == {"excluded": 1, "contaminated": 2}
    project.write("held/b.jsonl", texts(5, "later"))
    project.write("evals/b.jsonl", rows[10:20])
    project.write("chat.jinja", TEMPLATE.replace(": ", " says ").encode())
    (project.root / "spikes.txt").unlink()
    assert_same(again(project), first)
    assert (project.root / "again/out/current/tokenizer/chat_template.jinja").read_text() == TEMPLATE
    (project.root / "evals/a.jsonl").unlink()
    assert "evals/a.jsonl is gone" in errors_of(again(project))


def test_files_that_are_gone_or_changed_are_named_and_nothing_is_published(project, data):
    project.run(*data)
    (project.root / "web/0.jsonl").unlink()
    project.write("web/2.jsonl", texts(39, "web2"))
    error = errors_of(result := again(project))
    assert f"{project.root}/web/0.jsonl is gone" in error and f"{project.root}/web/2.jsonl has changed" in error
    assert "1.jsonl" not in error and result.status == "failed" and not (project.root / "again/out").exists()


APPENDED = {
    "a.jsonl": jsonl,
    "a.jsonl.gz": lambda rows: gzip.compress(jsonl(rows)),
    "a.txt": lambda rows: "\n\n".join(rows).encode(),
    "a.csv": lambda rows: "".join(f'"{row}"\n' for row in rows).encode(),
}


@pytest.mark.parametrize("budget", [None, 3000])
@pytest.mark.parametrize("name", APPENDED)
def test_a_version_is_made_from_the_old_bytes_of_a_file_that_was_appended_to(project, small_chunks, name, budget):
    old, new = ([text.replace("\n", "") for text in texts(200, tag)] for tag in ("old", "new"))
    head = b"text\n" * name.endswith(".csv") + APPENDED[name](old)
    keys = {"target_tokens": budget} | ({"text_unit": "paragraph"} if name.endswith(".txt") else {})
    first = project.run(project.write(name, head), **keys)
    version = project.out / "versions" / first.version
    project.write(name, head + b"\n\n" * name.endswith(".txt") + APPENDED[name](new))
    assert_same(again(project, version), first)
    # What the store remembers of the file's start must not pass for the whole file, nor the other way round.
    assert locked_steps(version).version == first.version
    assert texts_of(project.source(name, **keys | {"target_tokens": None})) == old + new
    assert_same(locked_steps(version), first)


def test_an_object_that_was_appended_to(project, s3):
    s3.put("s3://bucket/a.jsonl", jsonl(texts(30)))
    first = project.run("s3://bucket/a.jsonl")
    s3.put("s3://bucket/a.jsonl", jsonl(texts(40)))
    assert_same(again(project), first)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.jsonl",
            lambda rows: jsonl([text.replace("river", "rover") if len(rows) > 30 else text for text in rows]),
            "other content",
        ),
        ("a.jsonl", lambda rows: jsonl(rows[::-1]), "has changed"),
        ("a.json", lambda rows: json.dumps(rows).encode(), "has changed"),
        ("a.parquet", parquet, "has changed"),
    ],
)
def test_a_file_that_was_rewritten_longer_is_named(project, name, content, message):
    project.run(project.write(name, content(texts(30))))
    project.write(name, content(texts(40)))
    error = errors_of(again(project))
    assert name in error and message in error and not (project.root / "again/out").exists()


def test_a_change_that_keeps_the_size_is_told_from_a_touch(project, data):
    first = project.run(*data)
    for file in project.root.glob("web/*"):
        file.touch()
    assert not run_steps(project.root / "blend.yaml").changed
    assert_same(again(project), first)
    edit_in_place(project.root / "web/1.jsonl")
    error = errors_of(again(project, name="third"))
    assert "web/1.jsonl" in error and "0.jsonl" not in error and not (project.root / "third/out").exists()
    shutil.rmtree(project.store / "origins")  # then only the stamps can tell
    error = errors_of(again(project, name="third"))
    assert "web/1.jsonl" in error and "a.jsonl.gz" not in error


def test_renamed_and_moved_files_are_found(project, data):
    first = project.run(*data, target_tokens=3000)
    (project.root / "web/old").mkdir()
    (project.root / "web/0.jsonl").rename(project.root / "web/old/z.jsonl")
    grow(project)
    assert_same(result := again(project), first)
    assert f"{project.root}/web/0.jsonl as {project.root}/web/old/z.jsonl" in result.warnings[0]
    shutil.copytree(project.root / "web", project.root / "backup")
    shutil.rmtree(project.root / "web")
    assert "is gone" in errors_of(again(project, name="third"))
    blend = project.blend({"name": "web", "path": "backup"}, file="now.yaml")
    assert_same(again(project, blend=blend, name="third"), first)
    assert_same(again(project, project.root / "third/out", name="fourth"), first)


def test_a_project_that_was_moved_whole(project):
    old = project.another("old")
    old.write("data/a.jsonl", texts(50))
    first = digest(made := old.run("data", target_tokens=500))
    new = old.root.rename(project.root / "new")
    (new / "data/b.jsonl").write_bytes(jsonl(texts(50, "b")))
    result = locked_steps(new / "out")
    assert (digest(result), result.content_id, result.output_dir) == (first, made.content_id, str(new / "out"))
    assert result.sources[0].chunks_tokenized == 0 and not old.root.exists()


@pytest.mark.slow
def test_stages_after_and_copies(project, data):
    project.run(*data, target_tokens=1000, output_dir="earlier")
    stages = [
        {"name": "main", "target_tokens": 1500, "weights": {"web": 1, "code": 0}},
        {"name": "anneal", "target_tokens": 900, "weights": {"web": 0, "code": 1}},
    ]
    first = project.run(*data, stages=stages, after="earlier")
    copy(str(project.out), str(project.root / "copy"))
    grow(project)
    project.run(*data, target_tokens=2000, output_dir="earlier")
    for number, version in enumerate(["out", "copy", "copy/stages/anneal"]):
        assert_same(again(project, project.root / version, name=f"again{number}"), first)
    main = again(project, project.out / "stages/main")
    assert [stage.content_id for stage in main.stages] == [first.stages[0].content_id]
    with pytest.raises(BlendFileError, match="--output-dir"):
        locked_steps(project.root / "copy")
    copy(project.manifest()["after"][0], str(project.root / "handed"))
    shutil.rmtree(project.root / "earlier")
    with pytest.raises(BlendFileError, match="Say where that one or a copy of it is"):
        again(project, project.root / "copy", name="lost")
    today = project.blend(*data, after="handed")
    assert_same(locked_steps(project.root / "copy", today, output_dir=project.root / "found"), first)


@pytest.mark.slow
def test_a_sweeps_variants_share_one_record_and_can_be_made_alone(project, data):
    swept = sweep_steps(project.blend(*data, target_tokens=2000, validation={"documents": 2}), 3)
    records = list(project.out.glob("sweep/*/current/inputs.jsonl.gz"))
    assert len(records) == 3 and len({record.stat().st_ino for record in records}) == 1
    assert len({variant.content_id for variant in swept.variants}) == 3
    grow(project)
    assert again(project, swept.variants[1].output_dir).content_id == swept.variants[1].content_id
    assert "web: 1 input file added: 00.jsonl." in sweep_steps(project.root / "blend.yaml", 3).changes


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        {"target_tokens": 2000, "simulate_tokens": 90_000, "dedup": "exact"},
        {"target_tokens": 9000, "max_epochs": 1, "over_max_epochs": "redistribute", "weights": {"web": 1, "code": 9}},
    ],
)
def test_budgets_that_rest_on_the_sources_sizes(project, data, keys):
    first = project.run(*data, **keys)
    grow(project)
    assert_same(again(project), first)


def test_token_shards(project):
    stream = [token for ids in expected_ids(texts(60)) for token in (EOS, *ids[:-1])]

    def write(number, tokens):
        header = struct.pack("<3i", 20240520, 1, len(tokens)).ljust(1024, b"\0")
        project.write(f"shards/train_{number}.bin", header + np.array(tokens, "<u2").tobytes())

    write(1, stream[:1000])
    write(2, stream[1000:2000])
    [prefix] = project.source(project.write("a.jsonl", texts(20)), output_dir="pair").train
    for end in (".bin", ".idx"):
        project.write(f"pairs/a{end}", Path(prefix + end).read_bytes())
    pairs = {"path": "pairs", "format": "megatron", "tokenized_with": project.tokenizers.folder()}
    first = project.run({"path": "shards", "format": "llmc", "max_shards": 2}, pairs)
    write(0, stream[2000:])
    assert_same(again(project), first)
    (project.root / "pairs/a.idx").unlink()
    assert "pairs/a.idx is gone" in errors_of(again(project))


@pytest.mark.slow
def test_the_content_id_follows_tokens_masks_and_weights_alone(project):
    rows = [{"q": text, "a": "yes"} for text in texts(20)]
    pairs = {"path": project.write("pairs.jsonl", rows), "prompt_field": "q", "response_field": "a"}
    text = {"path": project.write("a.jsonl", texts(20))}
    first = project.run(pairs, text)
    assert first.content_id == project.manifest()["content_id"]
    other = project.another("other")
    moved = {"name": "b", "path": other.write("b.parquet", parquet(texts(20))), "weight": 5}
    assert other.run(moved, pairs | {"weight": 5}, outputs=["llmq"]).content_id == first.content_id
    variants = [(pairs, text | {"weight": 2}), (pairs | {"loss_mask": False}, text), (pairs, text | {"max_samples": 9})]
    assert len({first.content_id, *(project.run(*sources).content_id for sources in variants)}) == 4


def test_the_command(project, data, capsys):
    first = project.run(*data)
    assert main(["run", "--locked", str(project.out), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["version"], result["changed"], result["content_id"]) == (first.version, False, first.content_id)
    assert main(["run", "--locked", str(project.out), "--target-tokens", "5"]) == 2
    assert main(["run", "--locked", str(project.root / "web")]) == 1
    assert "holds no blend" in capsys.readouterr().err
    assert main(["run", "--locked", str(shutil.copytree(project.out / "current", project.root / "loose"))]) == 2
    with open(project.out / "current/config.yaml", "a") as config:
        config.write("seed: 1\n")
    with pytest.raises(DataError, match=r"config\.yaml is missing, or is not what was published"):
        locked_steps(project.out)


def test_a_file_name_that_is_not_utf8(project):
    project.write(os.fsdecode(b"data/caf\xe9.jsonl"), texts(5))
    first = project.run("data")
    assert_same(again(project), first)


@pytest.mark.slow
def test_an_edited_tokenizer_and_no_store_but_a_copy(project, caplog):
    folder = shutil.copytree(project.tokenizers.folder(SMOL), project.root / "tokenizer")
    chats = {"path": project.write("chat.jsonl", CHATS), "content_field": "messages"}
    sources = chats | {"name": "own"}, chats | {"name": "other", "weight": 2, "chat_template": TEMPLATE}
    first = project.run(*sources, tokenizer=str(folder))
    expected, published = digest(first), project.out / "current/tokenizer"
    copy(str(project.out), str(project.root / "copy"))
    shutil.rmtree(project.store)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "tokenizer.json").write_text("{}")
    result = again(project, project.root / "copy")
    assert (digest(result), result.content_id) == (expected, first.content_id) and "damaged" not in caplog.text
    for file in filter(Path.is_file, published.rglob("*")):
        assert (
            project.root / "again/out/current/tokenizer" / file.relative_to(published)
        ).read_bytes() == file.read_bytes()


def test_a_tokenizers_own_code_runs_only_if_asked_for_again(project):
    project.run(project.write("a.jsonl", texts(5)))
    version = project.out / "current"
    (version / "config.yaml").write_text(config := (version / "config.yaml").read_text() + "trust_remote_code: true\n")
    manifest = project.manifest()
    manifest["files"]["config.yaml"]["pieces"] = sum_of_bytes(config.encode()).pieces
    rewrite_record(version / "manifest.json", manifest)
    with pytest.raises(BlendFileError, match="runs its own code"):
        again(project)
    assert again(project, blend=project.blend("a.jsonl", trust_remote_code=True)).status == "complete"


@pytest.mark.slow
def test_a_new_commit_on_the_hub(project, hub):
    card = readme({"default": {"train": "data/train-*", "test": "data/test-*"}})
    files = {"data/train-0.parquet": parquet(texts(30)), "data/test-0.parquet": parquet(texts(5, "test"))}
    commit = hub.commit("org/data", {"README.md": card, **files})
    first = project.run({"hf_dataset": "org/data", "split": "train", "validation": {"split": "test"}})
    hub.commit("org/data", {name: parquet(texts(9, name)) for name in [*files, "data/train-1.parquet"]})
    assert_same(again(project), first)
    assert json.loads((project.root / "again/out/manifest.json").read_text())["sources"][0]["input"]["commit"] == commit


@pytest.mark.slow
def test_dataset_folders_and_splits_that_are_streamed(project, hub):
    def zipped(rows):
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            archive.writestr("a.jsonl", jsonl(rows))
        return buffer.getvalue()

    card = readme({"default": {"train": "data/*"}})
    hub.commit("org/zipped", {"README.md": card, "data/a.zip": zipped(texts(9, "hub"))})
    for folder, name, content in (("tables", "a.parquet", parquet(texts(9))), ("zips", "a.zip", zipped(["a", "b"]))):
        project.write(f"{folder}/README.md", card)
        project.write(f"{folder}/data/{name}", content)
    first = project.run(*({"hf_dataset": name} for name in ("org/zipped", "./tables", "./zips")), max_epochs=200)
    hub.commit("org/zipped", {"data/b.zip": zipped(["new"])})
    project.write("tables/data/0.parquet", parquet(["new"]))
    assert_same(again(project), first)
    project.write("zips/data/b.zip", zipped(["new"]))
    assert "zips/default/train has changed" in errors_of(again(project))


@pytest.mark.slow
def test_remote_files_and_their_secrets(project, s3, web):
    s3.put("s3://bucket/data/a.jsonl", jsonl(texts(30)))
    web.files["/b.jsonl"] = jsonl(texts(30, "b"))
    bucket = {"path": "s3://bucket/data", "storage_options": {"key": "testing", "secret": SECRET}}
    first = project.run(bucket, f"{web.url}/b.jsonl?signature={SECRET}")
    record = gzip.decompress((project.out / "current/inputs.jsonl.gz").read_bytes()).decode()
    assert "b.jsonl" in record and SECRET not in record
    s3.put("s3://bucket/data/0.jsonl", jsonl(texts(30, "new")))
    error = errors_of(again(project))
    assert "b.jsonl?*** needs its password or signature" in error and "a.jsonl" not in error
    assert_same(again(project, blend=project.root / "blend.yaml"), first)
