"""verify, inspect, trace and gc on the exports whose files have no header, and have other files beside them."""

import json
import shutil

import numpy as np
import pytest
import yaml

from support import reference, sweep_steps, texts
from tokenblend.cli.main import main

OUTPUTS = {"nanotron": {"shard_tokens": 3000}, "olmo_core": {"shard_tokens": 3000}}
PAIRS = [{"q": f"Question {n}?", "a": text.strip()} for n, text in enumerate(texts(100, "answer"))]


@pytest.fixture
def run(project):
    pairs = {"path": project.write("pairs.jsonl", PAIRS), "prompt_field": "q", "response_field": "a"}
    text = project.write("a.jsonl", texts(100))
    return lambda **keys: project.run(pairs, text, outputs=OUTPUTS, validation={"documents": 5}, **keys)


@pytest.fixture
def command(capsys):
    def call(*words, status=0):
        assert main([*map(str, words)]) == status
        return "".join(capsys.readouterr())

    return call


def test_verify_checks_every_file_and_a_run_restores_them(project, run, command):
    run()
    command("verify", project.out)
    files = [path for format in OUTPUTS for path in (project.out / "current" / format).rglob("*") if path.is_file()]
    by_suffix = {path.suffix: path for path in files}
    assert set(by_suffix) == {".ds", ".index", ".metadata", ".npy", ".mask", ".gz"}
    originals = {path: path.read_bytes() for path in by_suffix.values()}
    for path, content in originals.items():
        path.write_bytes(content[:-1])  # the store's file too, since the two are one on this disk
    problems = command("verify", project.out, status=1)
    assert all(path.name in problems for path in originals)
    run()
    assert {path: path.read_bytes() for path in originals} == originals


def test_inspect_decodes_them_with_their_masks(project, run, command):
    result, version = run(), project.out / "current"
    assert "olmo_core/valid-pairs-00000.uint16.npy" in command("inspect", project.out)
    for target in ("nanotron", "nanotron/train", "nanotron/train/00000.uint16.ds", "olmo_core"):
        found = json.loads(command("inspect", version / target, "--json"))["datasets"]
        assert "Question" in json.dumps(found[0]["samples"]) and found[0]["format"] == target.partition("/")[0]
    assert sum(one["tokens"] for one in found if "train" in one["name"]) == result.exports["olmo_core"].tokens
    pieces = [(one["text"], one["trained"]) for sample in found[0]["samples"] for one in sample["stretches"]]
    assert {trained for text, trained in pieces if "Question" in text} == {False}
    assert {trained for text, trained in pieces if "answer" in text} == {True}


@pytest.mark.parametrize(
    "name",
    [
        "nanotron/train/00001.uint16.ds",
        "nanotron/valid/00000.uint16.ds",
        "olmo_core/train-00002.uint16.npy",
        "olmo_core/valid-a-00000.uint16.npy",
        "olmo_core/valid-pairs-00000.uint16.npy",
    ],
)
def test_trace_leads_from_each_document_of_a_file_to_its_row(project, run, command, name):
    path = project.out / "versions" / run().version / name
    ids = np.fromfile(path, "<u2")
    traced = json.loads(command("trace", project.out, "--export", path, "--offset", 0, "--length", len(ids), "--json"))
    rows = {"a.jsonl": texts(100), "pairs.jsonl": [f"{pair['q']}\n{pair['a']}" for pair in PAIRS]}
    found = [rows[one["file"].rpartition("/")[2]][one["row"] - 1] for one in traced["samples"][0]["documents"]]
    assert "".join(f"{text}<|endoftext|>" for text in found) == reference().decode(ids)


def test_gc_frees_a_forgotten_version_whole_and_keeps_the_current_one(project, run, command):
    run()
    current = run(seed=1).version
    command("gc", "--store", project.store, "--keep-versions", 1, "--delete")
    assert [path.name for path in (project.out / "versions").iterdir()] == [current]
    kept = {export["entry"] for export in project.manifest()["exports"].values()}
    assert {f"exports/{path.name}" for path in (project.store / "exports").iterdir()} == kept
    command("verify", project.out)


def test_a_moved_copy_works_without_the_store_and_the_tokenizers_folder(project, run, command):
    tokenizer = shutil.copytree(project.tokenizers.folder(), project.root / "tokenizer")
    run(tokenizer=str(tokenizer))
    command("copy", project.out, project.root / "copy")
    moved = (project.root / "copy").rename(project.root / "moved")
    for folder in (project.store, project.out, tokenizer):
        shutil.rmtree(folder)
    command("verify", moved)
    assert "pairs.jsonl" in command("trace", moved, "--export", "olmo_core/valid-pairs-00000.uint16.npy", "--offset", 0)
    arguments = json.loads(command("args", moved, "--json").splitlines()[0])["trainer_arguments"]
    dataset = yaml.safe_load(arguments["nanotron"])["data_stages"][0]["data"]["dataset"]
    assert dataset["dataset_folder"] == [f"file://{moved}/nanotron/train"]
    assert dataset["tokenizer_name"] == f"{moved}/tokenizer"
    assert f"folder = '{moved}/olmo_core'" in arguments["olmo_core"]


def test_a_variant_holds_only_what_it_draws_and_validates_on_a_source_at_weight_0(project):
    sources = [project.write(f"{name}.jsonl", texts(300, name)) for name in ("web", "code")]
    table = project.write("given.csv", b"run,web,code\nweb-only,1,0\nmixed,1,3\n")
    blend = project.blend(*sources, target_tokens=8000, validation={"documents": 4}, outputs=["megatron", *OUTPUTS])
    for variant in sweep_steps(blend, weights=table).variants:
        version = project.out / "sweep" / variant.name / "current"
        for train, valid in (("nanotron/train/*.ds", "nanotron/valid/*.ds"), ("olmo_core/t*.npy", "olmo_core/v*.npy")):
            documents, held_out = (documents_in(version.glob(pattern)) for pattern in (train, valid))
            assert len(set(documents)) == len(documents) and not set(documents) & set(held_out)
            assert sorted(text.split()[0] for text in held_out) == ["code"] * 4 + ["web"] * 4
            for name in ("web", "code"):
                tokens = sum(len(reference().encode(text)) + 1 for text in documents if text.startswith(name))
                drawn = 8000 * variant.weights.get(name, 0)
                assert drawn <= tokens <= (drawn and drawn + 150)
        flags = variant.trainer_arguments["megatron_loss_per_source"].removesuffix(f" --seed {variant.seed}")
        assert flags.endswith("--validation-set-names web code")


def documents_in(paths):
    return "".join(reference().decode(np.fromfile(path, "<u2")) for path in paths).split("<|endoftext|>")[:-1]
