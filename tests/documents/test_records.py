"""Records in the shapes that people have, from file to tokens."""

import csv
import io
import itertools
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support import SMOL, expected_ids, ids_of, jsonl, reference, texts_of
from tokenblend.errors import BlendFileError
from tokenblend.fs.folder import Folder
from tokenblend.store.chunks import read_index

from .chat_support import assistant, user

TURNS = [user("Hi"), assistant("Hello.")]
PAIR = {"prompt_field": "instruction", "response_field": "output"}


def chat_ids(messages):
    return reference(SMOL).apply_chat_template(messages, return_dict=False)


def written(project, kind, rows):
    path = project.root / f"a.{kind}"
    if kind == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif kind == "arrow":
        with pa.ipc.new_file(path, (table := pa.Table.from_pylist(rows)).schema) as writer:
            writer.write(table)
    elif kind == "csv":
        cells = ([one if isinstance(one, str) else json.dumps(one) for one in row.values()] for row in rows)
        csv.writer(text := io.StringIO()).writerows([list(rows[0]), *cells])
        path.write_text(text.getvalue())
    else:
        path.write_bytes(jsonl(rows))
    return path


def warned(project, *sources, **keys):
    return "\n".join(project.run(*sources, **keys).warnings)


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "arrow", "csv"])
def test_every_reader_delivers_the_fields_beside_the_content(project, kind):
    path = written(project, kind, [{"chosen": TURNS, "system": "Be kind.", "a b": "Title", "text": "Body"}])
    source = project.source(path, tokenizer=SMOL, content_field="chosen")
    assert ids_of(source) == [chat_ids([{"role": "system", "content": "Be kind."}, *TURNS])]
    source = project.source(path, content_template="{{ record['a b'] }}\n{% if lead %}x{% endif %}\n{{ text }}")
    assert texts_of(source) == ["Title\n\nBody"]
    assert project.source(path).chunks_tokenized == 1
    assert project.source(project.write("same.jsonl", b'{"text":"Body"}\n')).chunks_tokenized == (
        kind in ("jsonl", "csv")
    )


def test_record_templates_hide_no_mistake(project):
    path = project.write("a.jsonl", [{"a": "x", "b": None, "c": [1]}])
    assert texts_of(project.source(path, content_template="{{ a ~ b }}{{ b }}")) == ["x"]
    assert "no field `d`; the record has: a, b, c" in project.error(path, content_template="{{ d }}")
    assert "it prints a list" in project.error(path, content_template="{{ c }}")
    assert "`content_template` makes a value of over" in project.error(path, content_template="{{ a * 10**10 }}")
    assert "there is no field `d`" in warned(project, path, content_template="{{ a }}{{ 1 if d else 2 }}")
    with pytest.raises(BlendFileError, match="`content_field` or `content_template`"):
        project.run(path, content_template="{{ a }}", content_field="a")


def test_arrows_json_type_is_decoded(project):
    column = pa.array([json.dumps(message) for message in TURNS], pa.json_())
    table = pa.table({"messages": pa.ListArray.from_arrays([0, 2], column), "text": pa.array(['"Hi"'], pa.json_())})
    pq.write_table(table, path := project.root / "a.parquet")
    assert ids_of(project.source(path, tokenizer=SMOL, content_field="messages")) == [chat_ids(TURNS)]
    assert texts_of(project.source(path)) == ["Hi"]


def test_prompt_and_completion_as_lists_train_only_the_completion(project):
    prompt, completion = [*TURNS, user("Again")], [assistant("Bye.")]
    path = project.write("a.jsonl", [{"instruction": prompt, "output": completion}])
    source = project.source(path, tokenizer=SMOL, **PAIR)
    mask = np.fromfile(f"{source.train[0]}.mask", np.uint8)
    assert ids_of(source) == [chat_ids(prompt + completion)]
    assert reference(SMOL).decode(list(itertools.compress(ids_of(source)[0], mask))) == "Bye.<|im_end|>"


def test_records_under_a_key_and_bare_records(project):
    wrapped = {"tags": [1], "set": {"rows": [{"text": "a"}, {"text": "b"}]}, "n": 2}
    path = project.write("a.json", json.dumps(wrapped, indent=1).encode())
    assert "`records_field: set.rows`" in project.error(path)
    assert texts_of(project.source(path, records_field="set.rows")) == ["a", "b"]
    assert "no list under `rows`. The keys there are: tags, set, n" in project.error(path, records_field="rows")
    assert texts_of(project.source(project.write("b.json", b'["a", "b"]'))) == ["a", "b"]
    for name, content in (("c.json", json.dumps([TURNS] * 2).encode()), ("d.jsonl", jsonl([TURNS] * 2))):
        assert ids_of(project.source(project.write(name, content), tokenizer=SMOL)) == [chat_ids(TURNS)] * 2


def test_content_type_says_whether_a_field_is_text(project):
    code = [json.dumps(TURNS), '[{"role": broken', "x = 1", "y = 2", "z = 3"]
    path = project.write("a.jsonl", [{"content": text} for text in code])
    assert ids_of(project.source(path, content_field="content", content_type="text")) == expected_ids(code)
    path = project.write("b.jsonl", [{"text": code[0], "messages": code[0]}])
    assert texts_of(project.source(path, content_field="messages", content_type="text")) == code[:1]
    assert ids_of(project.source(path, tokenizer=SMOL, content_type="messages")) == [chat_ids(TURNS)]


@pytest.mark.slow
def test_a_spelled_bos_is_not_doubled(project):
    name, path = "FacebookAI/roberta-base", project.write("a.jsonl", ["<s>Hi</s>"])
    assert ids_of(project.source(path, tokenizer=name, parse_special_tokens=True)) == [reference(name).encode("Hi")]


def test_a_chunk_keeps_each_documents_line(project):
    path = project.write("a.jsonl", jsonl(["a", "", "w " * 50]) + b"\n" + jsonl(["b"]))
    project.source(path, max_document_tokens=10, overlong="drop")
    [file] = project.store.glob("chunks/*/*/*")
    assert read_index(Folder(str(file.parents[1])), file.name).lines.tolist() == [0, 4]
