"""Traceable: each selected document leads to its file and row."""

import gzip
import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash

from support import SMOL, jsonl, texts, texts_of
from tokenblend.fs.folder import Folder
from tokenblend.limits import LIMITS
from tokenblend.selection.origins import locate
from tokenblend.store.manifest import open_blend

pytestmark = pytest.mark.usefixtures("small_chunks")


def origins_of(project, split="train"):
    record = open_blend(str(project.out))[1].sources[0]
    count = sum(part.documents for part in getattr(record, split))
    return locate(Folder(str(project.store)), record, split, range(count))


@pytest.mark.parametrize("cap", [None, 300])
def test_every_document_leads_to_the_row_that_holds_its_text(project, monkeypatch, cap):
    monkeypatch.setattr(LIMITS, "origins_file_chunks", 5)
    files = {name: texts(1500, name) for name in ("a.jsonl", "b.jsonl.gz", "c.parquet")}
    for rows in files.values():
        rows[3::7] = [""] * len(rows[3::7])
    pq.write_table(pa.table({"text": files["c.parquet"]}), buffer := io.BytesIO(), row_group_size=100)
    project.write("data/a.jsonl", files["a.jsonl"])
    project.write("data/b.jsonl.gz", gzip.compress(jsonl(files["b.jsonl.gz"])))
    project.write("data/c.parquet", buffer.getvalue())
    source = project.source(
        "data", max_samples=cap, validation={"documents": 30}, max_document_tokens=70, overlong="drop"
    )
    for split in ("train", "valid"):
        assert [files[one.file][one.row - 1] for one in origins_of(project, split)] == texts_of(source, split)


@pytest.mark.parametrize(
    ("keys", "hashed"),
    [
        ({"content_field": "q"}, "Hi"),
        ({"prompt_field": "q", "response_field": "a"}, "Hi\nYo"),
        ({"content_field": "messages"}, "Hi\nuser\nYo\nassistant"),
        ({"prompt_field": "q", "response_field": "a", "prompt_format": "chat"}, "Hi\nuser\nYo\nassistant"),
    ],
)
def test_the_ids_that_users_keep_in_exclude_lists(project, keys, hashed):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}]
    project.run(project.write("a.jsonl", [{"q": "Hi", "a": "Yo", "messages": messages}]), tokenizer=SMOL, **keys)
    assert [origin.id for origin in origins_of(project)] == [xxhash.xxh3_64_hexdigest(hashed.encode())]


def test_a_row_is_not_guessed_once_its_file_has_changed(project, caplog):
    source = project.source(project.write("a.jsonl", texts(6000)), max_samples=20)
    project.write("a.jsonl", texts(6000)[1:])
    origins = origins_of(project)
    assert all(
        one.row is None or texts(6000)[one.row - 1] == text for one, text in zip(origins, texts_of(source), strict=True)
    )
    assert any(one.row is None and "after byte" in one.place for one in origins) and "has changed" in caplog.text
