"""The `records` export, as `datasets`, `transformers` and ModelOpt take it, and its folder as a source."""

import csv
import gzip
import io
import json
import os
import random
import shutil
from collections import Counter
from pathlib import Path

import pytest

import tokenblend
from support import SMOL, ids_of, jsonl, locked_steps, reference, run_steps, sweep_steps, texts
from support.loopback import only_loopback, parquet, s3, seeded  # noqa: F401
from tokenblend.errors import DataError
from tokenblend.export import gather
from tokenblend.fs.folder import Folder
from tokenblend.limits import LIMITS
from tokenblend.sources import read_loop
from tokenblend.store.layout import Store
from tokenblend.tools.args import arguments_for
from tokenblend.tools.copy import copy
from tokenblend.tools.diff import diff
from tokenblend.tools.gc import Policy, collect
from tokenblend.tools.inspect import inspect
from tokenblend.tools.trace import Version, trace_row
from tokenblend.tools.verify import verify

TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PAIRS = [{"q": f"What is {n} doubled?", "a": f"It is {2 * n}."} for n in range(30)]
AS_PAIRS = {"prompt_field": "q", "response_field": "a"}
both_formats = pytest.mark.parametrize("format", ["jsonl", "parquet"])


@pytest.fixture(autouse=True)
def own_datasets_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")


@pytest.fixture
def small_shards(small_chunks, monkeypatch):
    monkeypatch.setattr(LIMITS, "records_shard_tokens", 4000)
    monkeypatch.setattr(LIMITS, "gathered_job_chunks", 3)
    monkeypatch.setattr(LIMITS, "span_bytes", 5000)


def rows_of(output, split="train"):
    files = sorted(Path(output).glob(f"current/records/{split}*.jsonl"))
    return [json.loads(line) for file in files for line in file.read_bytes().splitlines()]


def loaded(project):
    import datasets

    return {split: list(rows) for split, rows in datasets.load_dataset(str(project.out / "current/records")).items()}


def turns(*said):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(said)]


def with_tools(number):
    arguments = [{"port": "Brest", "depth": 0.3}, {"depth": number, "at": "2024-05-01"}, {}][number % 3]
    call = {"type": "function", "function": {"name": "tide", "arguments": arguments}}
    messages = [
        {"role": "user", "content": f"Tide {number}?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "4.2"},
        {"role": "assistant", "content": "High."},
    ]
    schema = {"type": "object", "properties": {name: {"minimum": 0.7} for name in arguments}}
    return {"messages": messages, "tools": [{"type": "function", "function": {"name": "tide", "parameters": schema}}]}


def chat_sources(project):
    share_gpt = [{"talk": [{"from": "human", "value": row["q"]}, {"from": "gpt", "value": "Many."}]} for row in PAIRS]
    return [
        {"path": project.write("tools.jsonl", map(with_tools, range(12))), "content_field": "messages", "weight": None},
        {"path": project.write("share.parquet", parquet(share_gpt)), "content_field": "talk", "weight": None},
        {"path": project.write("pairs.jsonl", PAIRS), **AS_PAIRS, "prompt_format": "chat", "weight": None},
    ]


def tokenized(row, name=SMOL):
    """What `transformers` makes of a row, as TRL calls it."""
    tokenizer = reference(name)
    if "messages" in row:
        tools = row.get("tools")
        return tokenizer.apply_chat_template(row["messages"], tools, chat_template=TEMPLATE, return_dict=False)
    text = row["text"] if "text" in row else row["prompt"] + row["completion"]
    return [*tokenizer(text)["input_ids"], tokenizer.eos_token_id]


def sources_of(project, kind):
    if kind == "chat":
        return chat_sources(project), {"chat_template": TEMPLATE}
    if kind == "pairs":
        return [{"path": project.write("pairs.jsonl", PAIRS), **AS_PAIRS, "separator": "\n\nAnswer: "}], {}
    return [{"path": project.write(f"{name}.jsonl", texts(40, name)), "weight": None} for name in "ab"], {}


@pytest.mark.parametrize(
    ("kind", "format"), [("text", "jsonl"), ("chat", "jsonl"), ("chat", "parquet"), ("pairs", "parquet")]
)
def test_tokenizing_the_records_gives_the_token_output_and_so_does_the_folder_as_a_source(project, kind, format):
    sources, keys = sources_of(project, kind)
    outputs = ["megatron", {"records": {"format": format}}]
    first = project.run(*sources, tokenizer=SMOL, outputs=outputs, validation={"documents": 3}, **keys)
    data = loaded(project)
    for split, name in (("train", "train"), ("valid", "validation")):
        for source in first.sources:
            own = [tokenized(row) for row in data[name] if row["source"] == source.name]
            assert sorted(own) == sorted(ids_of(source, split))
    if format == "jsonl":
        assert json.dumps(data["train"]) == json.dumps(rows_of(project.out))

    again = project.another("again")
    second = again.run(project.out / "current/records", tokenizer=SMOL, outputs=["megatron", "records"], **keys)
    for split, name in (("train", "train"), ("valid", "validation")):
        assert ids_of(second.sources[0], split) == list(map(tokenized, data[name]))
        assert rows_of(again.out, name) == [row | {"source": "records"} for row in data[name]]


@pytest.mark.parametrize(
    "keys",
    [{}, {"chosen_field": "right", "rejected_field": "wrong"}, {"response_field": "right", "label_field": "good"}],
    ids=["prompts", "preferences", "labelled"],
)
def test_texts_beside_messages_become_messages_and_read_back_as_their_kind(project, keys):
    plain = [{"q": f"Say {n}.", "right": f"{n}.", "wrong": "No.", "good": n < 2} for n in range(4)]
    chat = [row | {"q": turns("Hi.", "Ho.", row["q"])} for row in plain]
    files = project.write("plain.jsonl", plain), project.write("chat.jsonl", chat)
    project.run(*({"path": file, "prompt_field": "q", **keys, "weight": None} for file in files), tokenizer=SMOL)
    rows = loaded(project)["train"]
    assert sorted(len(row["prompt"]) for row in rows) == [1] * 4 + [3] * 4 and rows == rows_of(project.out)
    assert len(rows[0]) == 3 + len(keys) and turns("Say 1.") in [row["prompt"] for row in rows]
    student = project.another("student")
    student.run(project.out / "current/records", tokenizer=SMOL)
    assert rows_of(student.out) == [row | {"source": "records"} for row in rows]


def test_a_student_with_another_tokenizer_gets_the_same_ids_in_the_same_order(project, small_shards):
    big, small = project.write("big.jsonl", texts(600)), project.write("small.jsonl", texts(20, "small"))
    project.run(big, small, target_tokens=12_000, outputs="records", validation={"documents": 4}, flatten_newlines=True)
    taught = rows_of(project.out)
    assert len(list(project.out.glob("current/records/train-*"))) > 2
    assert max(Counter(row["id"] for row in taught).values()) > 2 and not any("\n" in row["text"] for row in taught)

    student = project.another("student")
    result = student.run(project.out / "current/records", tokenizer=SMOL, outputs=["hf"])
    import datasets

    learnt = datasets.load_dataset(str(student.out / "current/hf"))
    for split in ("train", "validation"):
        rows = rows_of(project.out, split)
        assert list(learnt[split]["id"]) == [row["id"] for row in rows]
        assert list(learnt[split]["input_ids"]) == list(map(tokenized, rows))
    assert result.warnings == []
    [traced] = trace_row(Version.open(str(student.out)), "hf/train-00000.parquet", 2).samples[0].documents
    assert (traced.file, traced.row, traced.id) == ("train-00000.jsonl", 3, taught[2]["id"])


def test_the_rows_are_those_of_the_token_exports_in_their_order(project, small_shards):
    import datasets

    sources = [{"path": project.write(f"{n}.jsonl", texts(300, f"s{n}")), "weight": n} for n in (1, 3)]
    project.run(*sources, target_tokens=16_000, outputs=["hf", "records"])
    tokens, rows = datasets.load_dataset(str(project.out / "current/hf"))["train"], rows_of(project.out)
    assert [(row["source"], row["id"]) for row in rows] == list(zip(tokens["source"], tokens["id"], strict=True))
    assert [tokenized(row, "openai-community/gpt2") for row in rows] == list(tokens["input_ids"])


@both_formats
def test_datasets_gives_every_value_back(project, format):
    chance = random.Random(0)
    floats = [0.3, 0.7, 1e-300, 1.7e308, -2.5e-7, *(chance.random() * 10 ** chance.randint(-9, 9) for _ in range(300))]
    numbered = [
        {"text": f"2024-01-{day:02d}", "answer": day, "score": floats[day], "id": day, "meta": {"lang": "en"}}
        for day in range(1, 20)
    ]
    worded = [
        {"text": f"2023-02-0{n} 10:00", "answer": answer, "tags": ["2024-01-01"] * n, "meta": {"floats": floats}}
        for n, answer in enumerate(["42", "true", '"quoted"', 2.0, [1, "a"], {}, None], 1)
    ]
    fields = ["answer", "score", "id", "meta", "meta.lang", "tags"]
    files = project.write("numbered.parquet", parquet(numbered)), project.write("worded.jsonl", worded)
    project.run(
        *({"path": file, "weight": None} for file in files), outputs={"records": {"fields": fields, "format": format}}
    )
    rows = loaded(project)["train"]
    assert list(rows[0]) == ["text", "source", "id", "answer", "score", "original_id", "meta", "meta.lang", "tags"]
    expected = {
        row["text"]: [*map(row.get, fields[:4]), row["meta"].get("lang"), row.get("tags")] for row in numbered + worded
    }
    found = {row["text"]: list(row.values())[3:] for row in rows}
    assert json.dumps(found, sort_keys=True) == json.dumps(expected, sort_keys=True)


def test_plain_records_load_from_their_lines_and_never_from_another_exports_cache(project):
    import datasets

    for tag in "ab":
        rows = [
            {"text": text, "n": n, "x": [[n / 7]], "late": None if n else True} for n, text in enumerate(texts(9, tag))
        ]
        project.run(project.write("a.jsonl", rows), outputs={"records": {"fields": ["n", "x", "late"]}})
        assert loaded(project) == {"train": rows_of(project.out)}
        assert not (project.out / "current/records/.parquet").exists()
    builder = datasets.load_dataset_builder(str(project.out / "current/records"))
    assert builder.info.features["late"] == datasets.Value("bool")  # without a look at the rows


def as_csv(rows):
    writer = csv.DictWriter(text := io.StringIO(), rows[0])
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()


def as_arrow(rows):
    import pyarrow as pa

    with pa.ipc.new_stream(sink := io.BytesIO(), (table := pa.Table.from_pylist(rows)).schema) as writer:
        writer.write_table(table, 50)
    return sink.getvalue()


WRITERS = {
    "jsonl": jsonl,
    "jsonl.gz": lambda rows: gzip.compress(jsonl(rows)),
    "json": lambda rows: json.dumps(rows, indent=1).encode(),
    "csv": as_csv,
    "parquet": lambda rows: parquet(rows, row_group_size=200),
    "arrow": as_arrow,
}


@pytest.mark.parametrize("extension", WRITERS)
def test_each_record_has_its_own_fields_in_every_type_of_file(project, small_shards, monkeypatch, extension):
    monkeypatch.setattr(LIMITS, "part_documents", 60)
    for part in "ab":
        rows = [{"text": text, "tag": f"{part} {n}", "n": n % 3} for n, text in enumerate(texts(400, part))]
        rows[5]["text"] += " straightforward" * 600  # longer than a chunk
        project.write(f"in/part={part}/data.{extension}", WRITERS[extension](rows))
    source = {"path": "in", "where": "n != 1", "validation": {"documents": 20}}
    result = project.run(source, target_tokens=20_000, outputs={"records": {"fields": ["tag", "part"]}})
    train, valid = rows_of(project.out), rows_of(project.out, "validation")
    assert (len(train), len(valid)) == (result.sources[0].documents, 20)
    assert all(row["text"].startswith(f"{row['tag']} ") and row["tag"][0] == row["part"] for row in train + valid)
    assert sorted(tokenized(row, "openai-community/gpt2") for row in train) == sorted(ids_of(result.sources[0]))


def noting_reads(monkeypatch):
    """List the file and the start of each read range that is gathered."""
    reads = []

    def segments_of(opened, read_range):
        reads.append((opened.file.name, read_range.start))
        return read_loop.segments_of(opened, read_range)

    monkeypatch.setattr(gather, "segments_of", segments_of)
    return reads


def test_only_what_is_selected_is_read_and_a_compressed_file_once(project, small_shards, monkeypatch):
    monkeypatch.setattr(LIMITS, "smallest_sample_chunks", 4)
    plain = project.write("plain.jsonl", texts(3000))
    packed = project.write("packed.jsonl.gz", gzip.compress(jsonl(texts(600, "packed"))))
    reads = noting_reads(monkeypatch)
    keys = {"target_tokens": 16_000, "validation": {"documents": 10}}
    project.run(plain, packed, outputs="records", **keys)
    by_file = Counter(name for name, _ in reads)
    assert len(set(reads)) == len(reads) and by_file["packed.jsonl.gz"] == 1
    assert 1 < by_file["plain.jsonl"] < os.path.getsize(plain) / 4096 / 5

    reads.clear()
    assert not project.run(plain, packed, outputs="records", **keys).changed
    project.run({"path": plain, "name": "new"}, packed, outputs={"records": {"format": "parquet"}}, **keys)
    assert reads == []


def test_a_run_that_fails_while_it_gathers_goes_on_from_there(project, small_shards, monkeypatch):
    data, reads = project.write("a.jsonl", texts(400)), noting_reads(monkeypatch)
    noting = gather.segments_of

    def failing(opened, read_range):
        if read_range.start >= 9:
            raise DataError("is out of reach.")
        return noting(opened, read_range)

    monkeypatch.setattr(gather, "segments_of", failing)
    assert "out of reach" in project.error(data, outputs="records")
    monkeypatch.setattr(gather, "segments_of", noting)
    project.run(data, outputs="records")
    assert [start for _, start in reads] == list(range(len(reads))) and len(reads) > 20
    assert sorted(row["text"] for row in rows_of(project.out)) == sorted(texts(400))


def test_input_that_is_no_longer_what_was_selected_stops_the_run(project, monkeypatch):
    monkeypatch.setattr("tokenblend.sources.listing.globs.local_stamp", lambda status: "a clock that stands still")
    monkeypatch.setattr(read_loop, "local_stamp", lambda status: "a clock that stands still")
    project.run(project.write("a.jsonl", ["The tide is high."]))
    data = project.write("a.jsonl", ["The tide is gone."])
    assert "a.jsonl no longer holds the records that were selected" in project.error(data, outputs="records")
    project.run(data, outputs="records", force=True)
    assert [row["text"] for row in rows_of(project.out)] == ["The tide is gone."]


def test_a_field_that_changes_gives_a_new_version_and_a_touch_does_not(project):
    versions = []
    for answer in ("old", "old", "new"):
        data = project.write("a.parquet", parquet([{"text": text, "answer": answer} for text in texts(9)]))
        result = project.run(data, outputs={"records": {"fields": ["answer"]}})
        assert {row["answer"] for row in rows_of(project.out)} == {answer}
        versions.append(result.version)
    assert versions[0] == versions[1] != versions[2] and result.sources[0].chunks_tokenized == 0
    changes = diff(*(str(project.out / "versions" / version) for version in versions[1:])).changes
    assert any("records" in change for change in changes)
    assert "no selected record has a value for `anwser`" in project.error(
        data, outputs={"records": {"fields": "anwser"}}
    )


def test_the_records_are_those_that_map_returns(project):
    project.write(
        "rules.py", b"def shout(record):\n    return {'text': record['text'].upper(), 'n': record['n'] + 1}\n"
    )
    data = project.write("a.parquet", parquet([{"text": "a b", "n": 1}]))
    project.run({"path": data, "map": "./rules.py:shout"}, outputs={"records": {"fields": ["n"]}})
    assert [(row["text"], row["n"]) for row in rows_of(project.out)] == [("A B", 2)]


@pytest.mark.parametrize(("overlong", "engine"), [("truncate", "auto"), ("split", "auto"), ("split", "reference")])
def test_a_text_is_cut_or_split_where_its_tokens_are(project, overlong, engine):
    long = [" ".join(text.replace("中文", "été").split()) for text in texts(12, words=60)]
    keys = {"max_document_tokens": 32, "overlong": overlong, "engine": engine}
    result = project.run(project.write("a.jsonl", [*long, "Short."]), outputs=["megatron", "records"], **keys)
    expected = reference().batch_decode(ids_of(result.sources[0]), skip_special_tokens=True)
    rows = rows_of(project.out)
    assert sorted(row["text"] for row in rows) == sorted(expected) and len({row["id"] for row in rows}) == 13
    student = project.another("student")
    student.run(project.out / "current/records", outputs="records", dedup="exact")
    assert [row["text"] for row in rows_of(student.out)] == list(dict.fromkeys(row["text"] for row in rows))


def test_a_long_last_text_is_cut_at_its_share(project):
    book = project.write("book.jsonl", texts(1, "book", words=20_000))
    project.run(book, project.write("a.jsonl", texts(200)), target_tokens=6000, outputs="records")
    tokens = Counter()
    for row in rows_of(project.out):
        tokens[row["source"]] += len(tokenized(row, "openai-community/gpt2"))
    assert tokens["book"] == pytest.approx(3000, rel=0.05) and tokens["a"] == pytest.approx(3000, rel=0.05)


def test_a_response_is_never_cut(project):
    source = {"path": project.write("a.jsonl", [*PAIRS, {"q": "Go on.", "a": "and on " * 50}]), **AS_PAIRS}
    assert project.error(source, max_document_tokens=32, outputs="records").endswith("\n  overlong: drop")
    project.run(source, max_document_tokens=32, overlong="drop", outputs="records")
    assert len(rows_of(project.out)) == len(PAIRS)


def test_kinds_that_cannot_share_a_file_are_refused_before_any_work(project):
    text, pairs = project.write("text.jsonl", texts(5)), {"path": project.write("pairs.jsonl", PAIRS), **AS_PAIRS}
    chat = {"path": project.write("chat.jsonl", [{"messages": turns("Hi.", "Ho.")}]), "content_field": "messages"}
    cases = [
        ((text, chat), "text has `text`; chat has `messages`. A trainer reads one kind"),
        ((text, pairs), "add to pairs:\n  loss_mask: false"),
        ((chat, pairs), "add to pairs:\n  prompt_format: chat"),
        ((text, {"path": pairs["path"], "prompt_field": "q"}), "a blend of its own"),
    ]
    for sources, message in cases:
        outputs = ["records", "hf"] if "prompt_format" in message else ["records"]
        assert message in project.error(*sources, tokenizer=SMOL, outputs=outputs)
    with pytest.raises(DataError, match="cannot share a file"):
        tokenblend.plan(project.root / "blend.yaml")
    assert not (project.store / "chunks").exists()

    project.run(text, pairs | {"loss_mask": False}, outputs="records")
    assert "What is 1 doubled?\nIt is 2." in [row["text"] for row in rows_of(project.out)]
    project.run(chat, pairs, tokenizer=SMOL, outputs="records", target_tokens=200)
    assert {tuple(turn["role"] for turn in row["messages"]) for row in rows_of(project.out)} == {("user", "assistant")}


def test_a_kind_that_shows_late_is_refused_too(project):
    rows = [*({"text": text} for text in texts(150)), {"text": turns("Hi.", "Ho.")}]
    assert "cannot share a file" in project.error(project.write("a.jsonl", rows), tokenizer=SMOL, outputs="records")


def test_turns_that_are_not_trained_on_stay_marked(project):
    flagged = turns("6 x 7?", "48.", "No.", "42.")
    flagged[1]["weight"] = 0
    chat = {"path": project.write("chat.jsonl", [{"messages": flagged}]), "content_field": "messages"}
    pair = {"path": project.write("pair.jsonl", [{"q": turns("a", "b", "c"), "a": "d"}]), **AS_PAIRS}
    result = project.run(*({**source, "weight": None} for source in (chat, pair)), tokenizer=SMOL, outputs="records")
    assert [[turn.get("weight") for turn in row["messages"]] for row in rows_of(project.out)] == [
        [None, 0, None, None]
    ] * 2
    assert sum("TRL does not read" in warning for warning in result.warnings) == 2
    student = project.another("student").source(project.out / "current/records", tokenizer=SMOL)
    assert student.trainable_tokens == sum(source.trainable_tokens for source in result.sources)


def test_modelopts_files_give_it_the_same_tokens_and_mask(project, small_shards, monkeypatch):
    import datasets

    monkeypatch.setattr(LIMITS, "records_shard_tokens", 100)
    plain = {"path": project.write("plain.jsonl", PAIRS), **AS_PAIRS}
    chat = {"path": project.write("chat.jsonl", [row | {"a": "Many."} for row in PAIRS]), **AS_PAIRS}
    outputs = {"hf": {}, "records": {"layout": "modelopt"}}
    keys = {"tokenizer": SMOL, "validation": {"documents": 2}, "outputs": outputs}
    result = project.run(
        plain,
        {"path": chat["path"], "prompt_template": "Say: {{ q }}", "response_field": "a", "prompt_format": "chat"},
        **keys,
    )
    folder, tokenizer = (project.out / "current/records").resolve(), reference(SMOL)
    assert result.trainer_arguments["records"].endswith(f"\n--sft --sft_dataset_root {folder}")
    assert sorted(path.name for path in folder.glob("*.jsonl")) == ["training.jsonl", "validation.jsonl"]
    for split, ours in datasets.load_dataset(str(project.out / "current/hf")).items():
        for row, labels in zip(rows_of(project.out, split), ours["labels"], strict=True):
            prompt, answer = (tokenizer(row[name].strip(" "))["input_ids"] for name in ("input", "output"))
            expected = [*[-100] * len(prompt), *answer, tokenizer.eos_token_id]
            assert labels in (expected, [*expected, -100])  # the template's last newline

    result = project.run(project.write("a.jsonl", texts(9)), outputs={"records": {"layout": "modelopt"}})
    assert sorted(row["text"] for row in rows_of(project.out)) == sorted(texts(9))
    assert result.trainer_arguments["records"].endswith("/training.jsonl --calib_num_samples 9")
    assert "Remove `layout: modelopt`" in project.error(
        {"path": plain["path"], "prompt_field": "q"}, outputs={"records": {"layout": "modelopt"}}
    )


@both_formats
def test_the_commands_know_it(project, format):
    rows = [{"text": text, "at": "2024-01-01"} for text in texts(30)]
    outputs = {"records": {"format": format, "fields": ["at"]}}
    result = project.run(data := project.write("a.jsonl", rows), outputs=outputs, validation={"documents": 3})
    first, name = loaded(project)["train"][0], f"records/train-00000.{format}"
    assert not locked_steps(project.out).changed

    store = Store(Folder(str(project.store)))
    collect(store, Policy(delete=True, drop_chunks=True))
    assert not project.run(data, outputs=outputs, validation={"documents": 3}).changed
    copy(str(project.out), copied := str(project.root / "copy"))
    shutil.rmtree(project.out)
    collect(store, Policy(delete=True, forget=(str(project.out),)))
    assert not [
        path for kind in ("gathered", "exports") for path in (project.store / kind).rglob("*") if path.is_file()
    ]

    assert verify(copied).problems == []
    assert f"{copied}/records" in arguments_for(copied).trainer_arguments["records"]
    [traced] = trace_row(Version.open(copied), name, 0).samples[0].documents
    assert (traced.id, rows[traced.row - 1]["text"]) == (first["id"], first["text"])
    for target in (copied, f"{copied}/records", f"{copied}/{name}"):
        shown = next(found for found in inspect(target, 1, None) if found.format == "records")
        assert shown.documents == result.sources[0].documents
        assert json.loads(shown.samples[0].stretches[0].text)["id"] == first["id"]
    Path(copied, name).write_bytes(Path(copied, name).read_bytes()[::-1])
    assert "checksum" in verify(copied).problems[0]
    with pytest.raises(DataError, match="checksum"):
        trace_row(Version.open(copied), name, 0)


@pytest.mark.parametrize("suffix", [".rows", ".index"])
def test_damaged_records_in_the_store_are_gathered_again(project, suffix):
    project.run(data := project.write("a.jsonl", texts(9)), outputs={"records": {"format": "parquet"}})
    [file] = project.store.glob(f"gathered/*/*{suffix}")
    file.write_bytes(file.read_bytes()[::-1])
    project.run(data, outputs="records")
    assert sorted(row["text"] for row in rows_of(project.out)) == sorted(texts(9))


def test_stages_get_other_records_and_a_sweep_gathers_once(project, monkeypatch):
    sources = [project.write(f"{name}.jsonl", texts(100, name)) for name in "ab"]
    stages = [{"name": name, "target_tokens": 2000} for name in ("first", "second")]
    project.run(*sources, stages=stages, outputs="records")
    files = sorted(project.out.glob("stages/*/records/train-00000.jsonl"))
    first, second = ({json.loads(line)["id"] for line in file.open("rb")} for file in files)
    assert first and second and not first & second

    sweep, reads = project.another("sweep"), noting_reads(monkeypatch)
    result = sweep_steps(sweep.blend(*sources, target_tokens=4000, outputs="records"), 3)
    assert len(reads) == 2
    for variant in result.variants:
        rows = rows_of(sweep.out / "sweep" / variant.name)
        tokens = sum(len(tokenized(row, "openai-community/gpt2")) for row in rows if row["source"] == "a")
        assert tokens == pytest.approx(4000 * variant.weights["a"], abs=120)


def test_on_s3_with_worker_processes(project, s3):  # noqa: F811
    s3.put("s3://bucket/in/a.jsonl", jsonl({"text": text, "n": n} for n, text in enumerate(texts(30))))
    keys = {"store": seeded(project, "s3://bucket/store"), "outputs": {"records": {"fields": ["n"]}}}
    first = project.run("s3://bucket/in/a.jsonl", output_dir="s3://bucket/out", backend=None, workers=1, **keys)
    folder = f"s3://bucket/out/versions/{first.version}/records"
    rows = list(map(json.loads, s3.get(f"{folder}/train-00000.jsonl").splitlines()))
    assert sorted((row["n"], row["text"]) for row in rows) == list(enumerate(texts(30)))
    assert run_steps(project.blend(folder, **keys)).status == "complete"
    assert rows_of(project.out) == [row | {"source": "records"} for row in rows]


@pytest.mark.parametrize("place", ["", "current", "current/records"])
def test_a_student_keeps_the_fields_and_reads_nothing_into_them(project, place):
    rows = [pair | {"id": n, "context": "Left out.", "reasoning": "Left out too."} for n, pair in enumerate(PAIRS)]
    source = {"path": project.write("a.jsonl", rows), "prompt_template": "{{ q }}", "response_template": "{{ a }}"}
    project.run(source, outputs={"records": {"fields": ["reasoning", "id", "context"]}})
    student, taught = project.another("student"), rows_of(project.out)
    student.run({"path": str(project.out / place), "name": "a"}, outputs="records")
    assert rows_of(student.out) == taught and "original_id" in taught[0]
    student.run(project.out / place, outputs={"records": {"fields": []}})
    assert list(rows_of(student.out)[0]) == ["prompt", "completion", "source", "id"]


def test_a_source_that_lacks_a_field_is_named_and_stops_no_stage(project):
    sources = [
        project.write("a.jsonl", [{"text": text, "n": 1} for text in texts(9)]),
        project.write("b.jsonl", texts(9, "b")),
    ]
    stages = [{"name": "both", "target_documents": 4}, {"name": "last", "target_documents": 4, "weights": {"a": 0}}]
    weighted = ({"path": path, "weight": 1} for path in sources)
    result = project.run(*weighted, stages=stages, outputs={"records": {"fields": ["n"]}})
    assert "null in every record of a source: `n` for b." in str(result.warnings)
    assert [json.loads(line)["n"] for line in (project.out / "stages/last/records/train-00000.jsonl").open()] == [
        None
    ] * 4


def test_a_cell_keeps_its_spaces(project):
    path = project.write("a.csv", b'q,printed,level\nPrint it.,"  7\n", 1\nSkip it.,8, 2\n')
    project.run(
        {"path": path, "prompt_field": "q", "where": "level == '1'"}, outputs={"records": {"fields": "printed"}}
    )
    assert [row["printed"] for row in rows_of(project.out)] == ["  7\n"]


def test_records_by_default_are_no_change_of_outputs(project):
    source = {"path": project.write("a.jsonl", PAIRS), "prompt_field": "q"}
    project.run(source, outputs="records")
    assert "outputs" not in str(project.run(source, target_documents=5).changes)


@pytest.mark.parametrize("extension", ["jsonl", "csv", "parquet"])
def test_a_missing_field_is_named_with_the_fix(project, extension):
    path = project.write(f"a.{extension}", WRITERS[extension](PAIRS * 4))
    error = project.error(path, prompt_field="q", response_field="reply")
    assert "Replace `reply` in the blend file" in error and "`q`" not in error and "content_field" not in error
