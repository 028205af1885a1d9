"""Pins what a broad set of blends publish, to the byte. A change of code alone must leave all of it as it is.

If the same blend is meant to give other data, say so in CHANGELOG.md, and run this with UPDATE_GOLDEN=1.
"""

import csv
import gzip
import hashlib
import io
import json
import os
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tokenblend
from support import EOS, SMOL, expected_ids, jsonl, sweep_steps, texts
from tokenblend.cli.main import main

GOLDEN = Path(__file__).with_name("golden.json")
COUNTS = ("tokens", "documents", "valid_tokens", "records", "held_out", "not_sampled", "dropped", "truncated")
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
ROW_FORMATS = {"hf": {"seq_length": 96, "pack": True}, "packed_parquet": {"seq_length": 96}, "llmq": {"pad_to": 96}}
STREAM_FORMATS = {name: {"shard_tokens": 7001} for name in ("llmc", "llmq", "nanotron", "olmo_core")}


def stored_gzip(data):
    """Without compression, so that the file's size does not depend on zlib's release."""
    return gzip.compress(data, compresslevel=0, mtime=0)


def records(count, tag, words=30):
    return [{"text": text, "score": number % 7} for number, text in enumerate(texts(count, tag, words))]


def conversations(count):
    call = {"type": "function", "function": {"name": "look", "arguments": {"at": "the river"}}}
    rows = []
    for number, (question, answer) in enumerate(zip(texts(count, "ask", 9), texts(count, "say", 12), strict=True)):
        turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        if number % 5 == 0:
            turns[1:1] = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "42"}]
        rows.append({"messages": turns})
    return rows


def pairs(count):
    return [{"q": f"question {number // 2} " * 6, "a": text} for number, text in enumerate(texts(count, "answer", 15))]


def file_types(project):
    table = pa.Table.from_pylist(records(600, "parquet"))
    pq.write_table(table, project.root / "table.parquet", row_group_size=90, compression="none")
    with pa.ipc.new_stream(project.root / "table.arrow", table.schema) as writer:
        writer.write_table(pa.Table.from_pylist(records(300, "arrow")), 70)
    csv.writer(sheet := io.StringIO()).writerows([["text"], *([text] for text in texts(300, "csv"))])
    for number in range(5):
        project.write(f"zipped/part-{number}.jsonl.gz", stored_gzip(jsonl(texts(150, f"zipped{number}"))))
    return [
        project.write("lines.jsonl", texts(900, "lines")),
        "table.parquet",
        "table.arrow",
        "zipped",
        project.write("sheet.csv", sheet.getvalue().encode()),
        project.write("array.json", json.dumps(records(300, "array")).encode()),
        {"path": project.write("book.txt", "\n\n".join(texts(300, "book")).encode()), "text_unit": "paragraph"},
    ]


def every_file_type(project):
    return project.run(*file_types(project), target_tokens=40_000, validation={"documents": 7})


def every_file_type_whole(project):
    return project.run(*file_types(project), validation={"fraction": 0.05}, seed=3)


def many_compressed_files(project):
    for number in range(300):
        project.write(f"data/{number:03d}.jsonl.gz", stored_gzip(jsonl(texts(40, f"shard{number}"))))
    return project.run("data", target_tokens=20_000)


def weights_by_size(project):
    group = [{"path": project.write(f"{tag}.jsonl", texts(count, tag))} for tag, count in (("a", 200), ("b", 1500))]
    sources = {"name": "group", "sources": group, "temperature": 2}, project.write("c.jsonl", texts(50, "c"))
    return project.run(*sources, target_tokens=30_000, max_epochs=3, over_max_epochs="redistribute")


def stream_formats(project):
    sources = (
        project.write("a.jsonl", texts(700, "a")),
        {"path": project.write("b.jsonl", texts(60, "b")), "weight": 0.4},
    )
    outputs = {"megatron": {}, "hf": {}, **STREAM_FORMATS}
    keys = {"validation": {"documents": 60}, "trainer": {"seq_length": 64}}
    sources[1]["validation"] = {"documents": 10}
    return project.run(*sources, target_tokens=30_000, outputs=outputs, **keys)


def long_texts_in_rows(project):
    sources = project.write("books.jsonl", texts(30, "book", 400)), project.write("web.jsonl", texts(400, "web"))
    return project.run(*sources, target_tokens=20_000, validation={"documents": 12}, outputs=ROW_FORMATS)


def limits_on_length(project):
    sources = [
        {"path": project.write(f"{rule}.jsonl", texts(200, rule, 60)), "overlong": rule}
        for rule in ("truncate", "drop", "split")
    ]
    return project.run(*sources, max_document_tokens=80, min_document_tokens=45, outputs=["megatron", "nanotron"])


def masked_sources(project):
    chat = {"path": project.write("chat.jsonl", conversations(300)), "content_field": "messages"}
    pair = {"path": project.write("pairs.jsonl", pairs(300)), "prompt_field": "q", "response_field": "a"}
    as_chat = pair | {"path": project.write("more.jsonl", pairs(340)[300:]), "prompt_format": "chat", "weight": 0.2}
    return chat | {"chat_template": TEMPLATE}, pair, as_chat, project.write("text.jsonl", texts(300))


def masks_in_rows(project):
    keys = {"validation": {"documents": 8}, "overlong": "truncate", "outputs": ROW_FORMATS}
    return project.run(*masked_sources(project), tokenizer=SMOL, target_tokens=24_000, **keys)


def masks_in_streams(project):
    keys = {"validation": {"tokens": 400}, "trainer": {"seq_length": 256}, "outputs": ["hf", "llmq", "olmo_core"]}
    return project.run(*masked_sources(project), tokenizer=SMOL, target_tokens=24_000, **keys)


def filters(project):
    rows, copies = records(900, "web"), records(300, "web") + records(500, "other")
    project.write("bench.jsonl", [text for text in texts(900, "web")[::40] if len(text) > 120])
    first = project.another("first").run(project.write("used.jsonl", records(100, "other")))
    sources = (
        {"path": project.write("web.jsonl", jsonl(rows) + b"broken\n"), "where": "score > 1"},
        project.write("b.jsonl", copies),
    )
    keys = {"dedup": "exact", "decontaminate": [{"path": "bench.jsonl"}], "after": first.output_dir}
    return project.run(*sources, target_tokens=36_000, validation={"documents": 9}, max_bad_fraction=0.01, **keys)


def one_input_twice(project):
    path = project.write("a.jsonl", records(600, "a"))
    sources = {"name": "all", "path": path}, {"name": "best", "path": path, "where": "score > 3"}
    return project.run(*sources, target_tokens=22_000, validation={"documents": 5})


def stages(project):
    listed = [{"name": "main", "target_tokens": 9000}, {"name": "anneal", "target_tokens": 6000, "weights": {"b": 4}}]
    sources = project.write("a.jsonl", texts(500, "a")), project.write("b.jsonl", texts(120, "b"))
    return project.run(*sources, stages=listed, validation={"documents": 6}, outputs=["megatron", "hf"])


def sweep(project):
    sources = [project.write(f"{tag}.jsonl", texts(400, tag)) for tag in "abc"]
    keys = {"target_tokens": 8000, "simulate_tokens": 30_000, "validation": {"documents": 6}, "outputs": ["hf"]}
    return sweep_steps(project.blend(*sources, **keys), variants=3)


def token_shards(project):
    ids = [token for document in expected_ids(texts(400, "llmc")) for token in [EOS, *document[:-1]]]
    header = np.array([20240520, 1, len(ids), *[0] * 253], "<i4").tobytes()
    shards = {"path": project.write("shard.bin", header + np.array(ids, "<u2").tobytes()), "format": "llmc"}
    [prefix] = project.another("first").source(project.write("a.jsonl", texts(400, "megatron"))).train
    for suffix in (".bin", ".idx"):
        project.write(f"pair{suffix}", Path(prefix + suffix).read_bytes())
    pair = {"path": "pair.bin", "format": "megatron", "tokenized_with": project.tokenizers.folder()}
    return project.run(shards, pair, target_tokens=15_000)


def other_tools(project):
    rows = ["", "a<|endoftext|>b", *texts(100)]
    sources = [{"path": project.write(f"{tool}.jsonl", rows), "compat": tool} for tool in ("megatron", "modelopt")]
    return project.run(*sources)


def real_sizes(project):
    """It has several chunks, pieces and shards at the sizes that users get."""
    sources = project.write("long.jsonl", texts(16_000, "long", 400)), project.write("short.jsonl", texts(9000))
    sources = {"path": sources[0], "weight": 20}, sources[1]
    return project.run(*sources, target_tokens="9500k", outputs={"megatron": {}, "llmc": {"shard_tokens": "4M"}})


def sum_of(*parts):
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]


def content(path):
    """Leave out what depends on the release of a library, or on the test's folder."""
    if path.suffix == ".parquet":
        return json.dumps(pq.read_table(path).to_pydict()).encode()
    if path.suffix == ".yaml":
        return re.sub(rb"description: .*", b"", path.read_bytes())
    if path.suffix == ".metadata":
        return path.read_bytes().partition(b"|")[2]
    return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()


def loaded(folder):
    dataset = tokenblend.load(folder, seq_length=256)
    samples = (dataset[number] for number in range(0, len(dataset), 1 + len(dataset) // 50))
    columns = ("input_ids", "labels", "source_id")
    return sum_of(*(np.asarray(sample[name], "<i8").tobytes() for sample in samples for name in columns))


def traced(folder, source, capsys):
    capsys.readouterr()
    assert main(["trace", str(folder), "--source", source, "--document", "3", "--json"]) == 0
    [document] = json.loads(capsys.readouterr().out)["samples"][0]["documents"]
    return f"{document['id']} {document['row']}"


def describe_version(folder, capsys):
    manifest = json.loads((folder / "manifest.json").read_text())
    found = {"content_id": manifest["content_id"], "load": loaded(folder)}
    for source in manifest["sources"]:
        merged = Path(manifest["store"], source["merged"])
        names = [name for part in source["train"] + source["valid"] for name in sorted(part["files"])]
        found[source["name"]] = {
            "counts": json.dumps([source["counts"][name] for name in COUNTS]),
            "files": sum_of(*(name.encode() + content(merged / name) for name in names)),
            "traced": traced(folder, source["name"], capsys) if source["counts"]["documents"] > 3 else None,
        }
    for name in manifest["exports"]:
        files = sorted(path for path in (folder / name).rglob("*") if path.is_file())
        found[f"export {name}"] = sum_of(*(path.name.encode() + content(path) for path in files))
    return found


def check(blend, project, capsys):
    result = blend(project)
    assert result.status == "complete", result.error
    folders = {stage.name: project.out / "stages" / stage.name for stage in result.stages}
    folders |= {variant.name: Path(variant.output_dir) / "current" for variant in result.variants}
    folders = folders or {"current": project.out / "current"}
    found = {name: describe_version(folder, capsys) for name, folder in folders.items()}
    if os.environ.get("UPDATE_GOLDEN"):
        GOLDEN.write_text(json.dumps(json.loads(GOLDEN.read_text()) | {blend.__name__: found}, indent=1) + "\n")
    assert found == json.loads(GOLDEN.read_text())[blend.__name__]


@pytest.mark.parametrize(
    "blend",
    [
        *(every_file_type, every_file_type_whole, many_compressed_files, weights_by_size, token_shards, other_tools),
        *(stream_formats, long_texts_in_rows, limits_on_length, masks_in_rows, masks_in_streams),
        *(filters, one_input_twice, stages, sweep),
    ],
)
def test_a_blend_of_many_small_chunks(blend, project, small_chunks, capsys):
    check(blend, project, capsys)


def test_a_blend_of_real_chunks(project, capsys):
    check(real_sizes, project, capsys)
