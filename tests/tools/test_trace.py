"""`trace`, against the tokens that Megatron serves and that the exports hold, and the rows of the input."""

import json
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest

import tokenblend
from support import EOS, SMOL, Project, expected_ids, reference, texts, texts_of
from support.trainers import llmc_tokens, llmq_file
from tokenblend.cli.main import main
from tokenblend.limits import LIMITS

ROWS = {"web": texts(300, "web"), "code": texts(60, "code", words=60), "tiny": texts(25, "tiny", words=9)}
STEP = ["--seq-length", 32, "--global-batch-size", 100, "--train-samples", 1200]


def sources(project, names=ROWS):
    return [{"path": project.write(f"{name}.jsonl", ROWS[name]), "weight": 3 - at} for at, name in enumerate(names)]


@pytest.fixture(scope="module")
def blend(tmp_path_factory, tokenizers):
    project = Project(tmp_path_factory.mktemp("blend"), tokenizers)
    return project, project.run(*sources(project), validation={"documents": 4}, outputs=["megatron", "llmc", "hf"])


@pytest.fixture
def small_parts(small_chunks, monkeypatch):
    monkeypatch.setattr(LIMITS, "part_bytes", 10_000)


@pytest.fixture
def command(capsys, monkeypatch):
    monkeypatch.setattr("tokenblend.cli.main.gc", SimpleNamespace(set_threshold=lambda _: None, freeze=lambda: None))

    def run(folder, *flags):
        capsys.readouterr()
        status = main(["trace", str(folder), *map(str, flags)])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def trace(command):
    def run(folder, *flags):
        status, out, error = command(folder, *flags, "--json")
        assert status == 0, error
        return [sample["documents"] for sample in json.loads(out)["samples"]]

    return run


def row_text(document):
    """The input row that a traced document names."""
    assert Path(document["file"]).name == f"{document['source']}.jsonl"
    return ROWS[document["source"]][document["row"] - 1]


def tokens_from_rows(documents, stored=lambda ids: ids):
    """The tokens that the named rows give, where the trace says to look."""
    whole = expected_ids(map(row_text, documents))
    return [id for one, ids in zip(documents, whole, strict=True) for id in stored(ids)[one["start"] : one["stop"]]]


def megatron_dataset(arguments, train_samples, seed=1234, surplus=0.005):
    from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.utils import get_blend_from_list

    _, path, *split = shlex.split(arguments)
    if split:
        blend = {"blend": get_blend_from_list(Path(path).read_text().split()), "split": split[1]}
    else:
        blend = {"blend_per_split": [get_blend_from_list(json.loads(Path(path).read_text())["train"]), None, None]}
    config = GPTDatasetConfig(
        random_seed=seed,
        sequence_length=32,
        mid_level_dataset_surplus=surplus,
        tokenizer=SimpleNamespace(eod=EOS, vocab_size=50_257, unique_identifiers={}),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        **blend,
    )
    return BlendedMegatronDatasetBuilder(GPTDataset, [train_samples, 0, 0], lambda: True, config).build()[0]


def assert_serves(dataset, first, samples):
    assert len(samples) == 100
    for number, documents in enumerate(samples, first):
        served = [*dataset[number]["tokens"].tolist(), int(dataset[number]["labels"][-1])]
        assert tokens_from_rows(documents) == served
        assert documents[0]["text"] == reference().decode(served[: documents[0]["stop"] - documents[0]["start"]])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("names", "keys"),
    [
        (ROWS, {"validation": {"documents": 4}}),
        (["web", "code"], {"trainer": {"split": "8,2,0"}}),
        (["tiny"], {"validation": {"documents": 4}}),
        (["tiny"], {}),
        (["web", "code"], {"max_document_tokens": 20, "overlong": "split"}),
    ],
)
def test_a_step_names_the_rows_that_megatron_serves(project, small_parts, trace, names, keys):
    result = project.run(*sources(project, names), **keys)
    assert (len(result.sources[0].train) > 1) == ("web" in names)
    dataset = megatron_dataset(result.trainer_arguments["megatron"], 1200)
    for step in (1, 12):
        assert_serves(dataset, (step - 1) * 100, trace(project.out, "--step", step, *STEP))


@pytest.mark.slow
def test_flags_replace_the_printed_arguments(project, trace):
    project.run(*sources(project), trainer={"seq_length": 32})
    flags = ["--consumed-samples", 777, *STEP[2:], "--seed", 0, "--mid-level-dataset-surplus", 0.9]
    dataset = megatron_dataset(f"- {project.out}/data_blend.txt --split 7,3", 1200, seed=0, surplus=0.9)
    assert_serves(dataset, 677, trace(project.out, *flags, "--split", "7,3"))
    dataset = megatron_dataset(f"- {project.out}/per_split.json", 1200, seed=0, surplus=0.9)
    assert_serves(dataset, 677, trace(project.out, *flags, "--per-split"))


def test_a_document_is_found_by_its_number_over_the_parts(project, small_parts, trace):
    source = project.source(*sources(project, ["web"]), validation={"documents": 4})
    assert len(source.train) > 1
    for split, flags, numbers in (("train", [], (0, 150, 295)), ("valid", ["--validation"], (0, 3))):
        for number in numbers:
            [[document]] = trace(project.out, "--source", "web", "--document", number, *flags)
            assert row_text(document) == texts_of(source, split)[number]
            assert document["text"] == row_text(document) + "<|endoftext|>"


def with_padding(documents, stored, length_of):
    """The tokens of whole pieces. One that ends before its document does is padded too."""
    pieces = (tokens_from_rows([one], stored) for one in documents)
    return [id for ids in pieces for id in ids + [EOS] * (length_of(len(ids)) - len(ids))]


@pytest.mark.parametrize(
    ("format", "options", "stored"),
    [
        ("llmc", {}, lambda ids: [EOS, *ids[:-1]]),
        ("llmq", {}, lambda ids: ids),
        ("llmq", {"pad_to": 50}, lambda ids: ids + [EOS] * 50),
    ],
)
def test_tokens_of_a_stream_lead_to_their_rows(project, small_parts, trace, format, options, stored):
    outputs = {format: {"shard_tokens": 9000, **options}}
    project.run(*sources(project), validation={"documents": 4}, outputs=outputs, target_tokens=30_000)
    files = sorted((project.out / "current" / format).iterdir())
    assert len(files) > 3
    for file in files:
        tokens = llmc_tokens(file) if format == "llmc" else llmq_file(file)[0][: -1 if options else None]
        for offset, length in ((0, len(tokens)), (len(tokens) - 77, 1)):
            [documents] = trace(project.out, "--export", file, "--offset", offset, "--length", length)
            row_tokens = options.get("pad_to", 0) if length > 1 else 0
            assert with_padding(documents, stored, lambda _, n=row_tokens: n) == tokens[offset : offset + length]


@pytest.mark.parametrize(
    ("format", "options", "stored"),
    [
        ("packed_parquet", {"seq_length": 64, "pad_seq_to_mult": 8}, lambda ids: ids + [EOS] * 7),
        ("hf", {"seq_length": 100, "pack": True}, lambda ids: ids),
        ("hf", {}, lambda ids: ids),
    ],
)
def test_rows_of_parquet_lead_to_their_rows(project, monkeypatch, trace, format, options, stored):
    monkeypatch.setattr(LIMITS, "packing_tokens", 4000)
    monkeypatch.setattr(LIMITS, "packings_per_file", 2)
    project.run(*sources(project), validation={"documents": 4}, outputs={format: options})
    files = sorted((project.out / "current" / format).glob("*.parquet"))
    assert len(files) > 2
    for file in (files[0], *files[-2:]):
        rows = pq.read_table(file)["input_ids"].to_pylist()
        for row in (0, len(rows) - 1):
            [documents] = trace(project.out, "--export", f"{format}/{file.name}", "--row", row)
            multiple = options.get("pad_seq_to_mult", 1)
            assert with_padding(documents, stored, lambda n, m=multiple: n + -(n - 1) % m) == rows[row]
        [[document]] = trace(project.out, "--export", file.name, "--offset", len(rows[0]))
        assert tokens_from_rows([document]) == rows[1][:1]


@pytest.mark.slow
def test_conversations_and_texts_with_their_own_endings_are_traced(project, trace):
    turns = [[{"role": "user", "content": text}, {"role": "assistant", "content": "Yes."}] for text in ROWS["tiny"]]
    chat = {"path": project.write("tiny.jsonl", [{"messages": one} for one in turns]), "content_field": "messages"}
    web, code = sources(project, ["web", "code"])
    entries = chat | {"eod_token": "<|endoftext|>"}, web | {"append_eod": False}, code
    project.run(*entries, tokenizer=SMOL, outputs=["llmc"], target_tokens=4000)
    file = project.out / "current/llmc/blend_train_000001.bin"
    [documents] = trace(project.out, "--export", file, "--offset", 0, "--length", len(llmc_tokens(file)))
    assert {document["source"] for document in documents} == set(ROWS)
    assert all(row_text(document) in document["text"] for document in documents)
    assert "".join(document["text"] for document in documents) == reference(SMOL).decode(llmc_tokens(file))


def test_empty_documents_do_not_move_the_rows(project, small_parts, trace):
    rows = [text if number % 3 else "" for number, text in enumerate(ROWS["web"])]
    keys = {"keep_empty": True, "append_eod": False, "outputs": ["megatron", "hf"]}
    [source] = project.run(project.write("web.jsonl", rows), **keys).sources
    assert source.documents == len(rows) and len(source.train) > 1
    stored = pq.read_table(project.out / "current/hf/train-00000.parquet")["input_ids"].to_pylist()
    for row in (0, 99, 199):
        [[one]] = trace(project.out, "--export", "train-00000.parquet", "--row", row)
        assert one["text"] == rows[one["row"] - 1] == reference().decode(stored[row])
    for documents in trace(project.out, "--step", 1, *STEP):
        assert sum(one["stop"] - one["start"] for one in documents) == 33
        for one in documents:
            ids = reference().encode(rows[one["row"] - 1])
            assert (one["tokens"], one["text"]) == (len(ids), reference().decode(ids[one["start"] : one["stop"]]))


def test_an_export_that_holds_other_tokens_is_not_explained(project, command):
    project.run(*sources(project, ["tiny"]), outputs=["llmc"])
    with open(project.out / "current/llmc/blend_train_000001.bin", "r+b") as file:
        file.seek(1024 + 2 * 50)
        file.write(b"\x01\x00")
    status, _, error = command(project.out, "--export", "blend_train_000001.bin", "--offset", 50)
    assert status == 1 and "tokenblend verify" in error


def test_long_texts_are_shortened_unless_they_are_asked_for_in_full(blend, command):
    place = (blend[0].out, "--export", "blend_train_000001.bin", "--offset", 0, "--length", 3000)
    assert "\u2026" in command(*place)[1] and "\u2026" not in command(*place, "--full")[1]


def test_the_printed_id_excludes_the_document(project, command):
    project.write("a.jsonl", ["red \x1b[31m text", *ROWS["tiny"]])
    before = texts_of(project.source("a.jsonl"))
    status, out, _ = command(project.out, "--source", "a", "--document", before.index("red \x1b[31m text"))
    assert status == 0 and "red \\x1b[31m text" in out and "`exclude:`" in out
    id = next(line.split()[0] for line in out.splitlines() if line.endswith("a.jsonl, row 1"))
    assert sorted(texts_of(project.source("a.jsonl", exclude=[id]))) == sorted(ROWS["tiny"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "Say what to trace"),
        ("--step 1 --source web", "--step does not go with --source"),
        ("--seq-length 8", "Say what to trace"),
        ("--sample 0 --global-batch-size 2", "--global-batch-size does not go with --sample"),
        ("--source web --document 0 --seed 1", "--source does not go with --seed"),
        ("--sample 0", "Give --seq-length"),
        ("--sample 9999 --seq-length 64", "samples, which count from 0"),
        ("--export x --row 0 --offset 0", "--offset does not go with --row"),
        ("--step 1 --global-batch-size 4", "Give --train-samples"),
        ("--step 1 --global-batch-size 4 --train-samples 8", "Give --seq-length"),
        ("--step 3 --global-batch-size 4 --train-samples 8 --seq-length 8", "samples 8 to 11, and the run has 0 to 7"),
        ("--step 1 --global-batch-size 4 --train-samples 8 --seq-length 8 --split 1,999", "leaves no document"),
        ("--source wbe --document 0", "Did you mean `web`?"),
        ("--source web --document 4 --validation", "web has 4 validation documents"),
        ("--export nothing.bin --offset 0", "Its files are: llmc/blend_train_000001.bin"),
        ("--export versions/0123/llmc/blend_train_000001.bin --offset 0", "Give its own version's folder"),
        ("--export blend_val_000000.bin --offset 99999", "Lower --offset"),
        ("--export blend_val_000000.bin --row 0", "has no rows"),
        ("--export validation-00000.parquet --row 12", "has 12 rows"),
    ],
)
def test_a_place_that_is_not_there_is_refused(blend, command, flags, message):
    status, out, error = command(blend[0].out, *flags.split())
    assert (status, out) == (2, "") and message in error


@pytest.mark.parametrize(("split", "flags"), [("train", ["--seed", 5]), ("valid", ["--seed", 5, "--validation"])])
def test_a_sample_of_load_names_the_rows_that_it_holds(project, small_parts, trace, split, flags):
    project.run(*sources(project), validation={"documents": 4}, max_document_tokens=50, overlong="split")
    dataset = tokenblend.load(project.out, split, seq_length=32, seed=5)
    for number in range(0, len(dataset), len(dataset) // 6):
        [documents], sample = trace(project.out, "--sample", number, "--seq-length", 32, *flags), dataset[number]
        is_text = sample["labels"] != -100
        assert tokens_from_rows(documents) == sample["input_ids"][is_text].tolist()
        ids = [one["id"] for one in documents for _ in range(one["start"], one["stop"])]
        assert [f"{id:016x}" for id in sample["document_ids"]] == ids + ids[-1:] * (32 - len(ids))


@pytest.mark.parametrize("keys", [{"outputs": ["llmc"]}, {"prompt_field": "text", "response_field": "text"}])
def test_a_step_is_refused_where_megatron_is_no_output(project, command, keys):
    project.run(*sources(project, ["tiny"]), **keys)
    status, out, error = command(project.out, "--step", 1, *STEP)
    assert (status, out) == (2, "") and "no `megatron` in its `outputs`" in error


def test_it_imports_no_trainer_and_no_prefect(blend):
    places = [["--step", "2", *map(str, STEP)], ["--export", "blend_train_000001.bin", "--offset", "9"]]
    script = (
        "import sys; from tokenblend.cli.main import main\n"
        f"assert not any(main(['trace', {str(blend[0].out)!r}, *place]) for place in {places})\n"
        "assert not {'torch', 'megatron', 'prefect', 'transformers'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Sample 199\n" in done.stdout
