"""A key that a source states either applies, or is refused."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tokenblend
from support import SMOL, texts
from tokenblend import BlendFileError

TURNS = [{"role": "user", "content": "Hi\nthere"}, {"role": "assistant", "content": "Hello."}]
PAIR = {"prompt_field": "q", "response_field": "a"}


@pytest.fixture
def inputs(project):
    pq.write_table(pa.table({"text": texts(5)}), project.root / "table.parquet")
    return {
        "text": {"path": project.write("text.jsonl", texts(5))},
        "table": {"path": "table.parquet"},
        "book": {"path": project.write("book.txt", b"one line\nand another\n")},
        "pair": {"path": project.write("pair.jsonl", [{"q": "Why?", "a": "Because."}]), **PAIR},
        "chat": {"path": project.write("chat.jsonl", [{"messages": TURNS}]), "content_field": "messages"},
    }


@pytest.mark.parametrize(
    ("kind", "key", "value", "fix"),
    [
        ("text", "text_unit", "line", "format: text"),
        ("table", "text_unit", "paragraph", "remove `text_unit`"),
        ("text", "quoted", False, "CSV and TSV"),
        ("table", "encoding", "cp1252", "binary"),
        ("text", "separator", " ", "joined as plain text"),
        ("text", "prompt_format", "chat", "`prompt_field`"),
        ("pair", "chat_template", "{{ messages }}", "prompt_format: chat"),
        ("pair", "system_field", "persona", "prompt_format: chat"),
        ("text", "chat_template_kwargs", {"enable_thinking": False}, "`content_field`"),
        ("chat", "flatten_newlines", True, "`chat_template`"),
        ("chat", "add_bos", False, "`chat_template`"),
    ],
)
def test_a_key_that_would_be_ignored_stops_the_run(project, inputs, kind, key, value, fix):
    with pytest.raises(BlendFileError, match=f"{kind}: `{key}` would be ignored") as raised:
        project.attempt(inputs[kind] | {key: value}, tokenizer=SMOL)
    assert fix in str(raised.value) and not (project.out / "current").exists()


def test_token_shards_take_no_key_for_text(project):
    [prefix] = project.another("first").source(project.write("a.jsonl", texts(5))).train
    shards = {"path": f"{prefix}.bin", "format": "megatron", "tokenized_with": project.tokenizers.folder()}
    assert project.source(shards).documents == 5
    for key, value in {"flatten_newlines": True, "content_field": "body", "append_eod": False}.items():
        with pytest.raises(BlendFileError, match=f"`{key}` would be ignored"):
            project.attempt(shards | {key: value})


def test_a_key_about_files_is_refused_before_any_work_and_by_plan(project, inputs):
    with pytest.raises(BlendFileError, match="text_unit"):
        project.attempt(inputs["text"], text_unit="line")
    assert not (project.store / "chunks").exists()
    with pytest.raises(BlendFileError, match="text_unit"):
        tokenblend.plan(project.root / "blend.yaml")


def test_another_source_that_uses_a_key_does_not_excuse_one_that_states_it(project, inputs):
    with pytest.raises(BlendFileError, match="text: `text_unit`"):
        project.attempt(*(inputs[kind] | {"text_unit": "line"} for kind in ("book", "text")))


def test_inherited_keys_and_defaults_apply_where_they_can(project, inputs):
    keys = {"text_unit": "line", "prompt_format": "chat", "separator": " ", "flatten_newlines": True, "quoted": False}
    inputs["table"] |= {"text_unit": "file", "encoding": "utf-8", "system_field": []}
    result = project.run(*inputs.values(), tokenizer=SMOL, max_epochs=100, **keys)
    assert [source.documents for source in result.sources] == [5, 5, 2, 1, 1]
