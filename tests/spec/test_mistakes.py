"""Whatever stands under a key, the answer is a message."""

import contextlib

import pytest

from tokenblend.errors import BlendFileError
from tokenblend.spec.loading import load_spec
from tokenblend.spec.model import Blend, Entry
from tokenblend.spec.outputs import Outputs

BLEND = {"tokenizer": "a/b", "output_dir": "out", "sources": [{"path": "a.jsonl"}]}


@pytest.mark.parametrize("value", [{}, {"typo": 1}, [{}], [{"typo": 1}], {"a": {}}, {"a": {"typo": 1}}, "a/b"], ids=str)
def test_no_missing_or_unknown_key_crashes_the_message(value):
    changes = [{key: value} for key in Blend.model_fields]
    changes += [{"sources": [{"path": "a.jsonl", key: value}]} for key in Entry.model_fields]
    changes += [{"outputs": {key: value}} for key in Outputs.model_fields]
    for change in changes:
        with contextlib.suppress(BlendFileError):
            load_spec(BLEND | change)


@pytest.mark.parametrize(
    ("teacher", "message"),
    [
        ({"model": "a/b", "topk": 8}, "unknown key `teacher.topk`. Did you mean `top_k`"),
        ({"url": "http://127.0.0.1:8000"}, "`teacher.model` is missing"),
        ("a/b", "such as {model: "),
    ],
)
def test_a_teacher_that_is_written_wrongly(teacher, message):
    with pytest.raises(BlendFileError, match=message):
        load_spec(BLEND | {"teacher": teacher, "trainer": {"seq_length": 8}})


@pytest.mark.parametrize(
    ("change", "ending"),
    [
        ({"tokens": 5}, "Did you mean `target_tokens` or `simulate_tokens` or `min_document_tokens`?"),
        ({"Output-Dir": "a"}, "Did you mean `output_dir`?"),
        ({"seq_length": 8}, "`seq_length` belongs under `trainer`."),
        ({"sources": [{"path": "a.jsonl", "top_k": 8}]}, "`sources[0].top_k` belongs under `teacher`."),
        ({"trainer": {"target_tokens": 8}}, "belongs at the top of the file, without indentation."),
        ({"validation": {"qqq": 1}}, "The keys here are: tokens, documents, fraction, split, path, files."),
    ],
)
def test_an_unknown_key_gets_the_nearest_ones_or_its_place(change, ending):
    with pytest.raises(BlendFileError) as raised:
        load_spec(BLEND | change)
    assert str(raised.value).endswith(ending)


def test_a_key_that_is_like_none_of_dozens_gets_three():
    with pytest.raises(BlendFileError, match=r"Of the \d\d keys here, the nearest are: \w+, \w+, \w+\.$"):
        load_spec(BLEND | {"sources": [{"path": "a.jsonl", "colour": "red"}]})
