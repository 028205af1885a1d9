"""A new filter is one class and one entry in the table."""

import pytest

import tokenblend
from support import texts, texts_of
from tokenblend.selection.filters.filter import TextFilter
from tokenblend.selection.filters.table import FILTERS
from tokenblend.spec.model import Benchmark, Blend, Entry
from tokenblend.spec.source_options import FilterOptions
from tokenblend.tools.preview import preview


class Mentions(TextFilter, frozen=True):
    reason = "mentions"
    word: str

    def drops_text(self, text: str) -> bool:
        return self.word in text


@pytest.fixture
def without_word(monkeypatch, small_chunks):
    """Add the filter to the table, and give a way to set its key, as if the blend file's model had it."""
    monkeypatch.setitem(FILTERS, "without_word", Mentions)
    return lambda word: monkeypatch.setattr(Entry, "without_word", word, raising=False)


DOCUMENTS = texts(600)


def test_it_leaves_out_the_right_documents_under_its_reason(project, without_word):
    without_word("river")
    result = project.run(project.write("a.jsonl", DOCUMENTS))
    [source], kept = result.sources, [text for text in DOCUMENTS if "river" not in text]
    assert texts_of(source) == kept
    assert source.dropped == {"mentions": len(DOCUMENTS) - len(kept)}
    assert not [warning for warning in result.warnings if "% of its" in warning]
    assert "without_word: river" in (project.out / "current/report.html").read_text()
    assert preview(project.root / "blend.yaml", 1, (), {})[0].dropped.keys() == {"mentions"}


def test_other_documents_fill_the_cap(project, without_word):
    without_word("river")
    source = project.source(project.write("a.jsonl", DOCUMENTS), target_tokens=3000)
    assert 3000 <= source.tokens < 3200
    assert not [text for text in texts_of(source) if "river" in text]


def test_a_new_setting_gives_a_new_selection_and_tokenizes_nothing(project, without_word):
    path = project.write("a.jsonl", DOCUMENTS)
    assert project.source(path).chunks_tokenized > 1
    for word in ("river", "copper", "river"):
        without_word(word)
        source = project.source(path)
        assert texts_of(source) == [text for text in DOCUMENTS if word not in text]
        assert source.chunks_tokenized == 0


def test_its_answers_are_cached(project, without_word, monkeypatch):
    without_word("river")
    path = project.write("a.jsonl", DOCUMENTS)
    project.run(path)
    monkeypatch.delattr(Mentions, "drops_text")
    assert project.source(path, max_samples=50).documents == 50


def test_an_edit_takes_effect_with_a_new_version(project, without_word, monkeypatch):
    without_word("river")
    path = project.write("a.jsonl", ["river", "copper"])
    assert texts_of(project.source(path)) == ["copper"]
    monkeypatch.setattr(Mentions, "drops_text", lambda self, text: self.word not in text)
    monkeypatch.setattr(Mentions, "version", 2)
    assert texts_of(project.source(path)) == ["river"]


def test_each_filter_has_a_key_of_the_blend_file_and_a_reason_of_its_own():
    assert FILTERS.keys() <= Blend.model_fields.keys()
    assert len({kind.reason for kind in FILTERS.values()}) == len(FILTERS)


def test_a_look_that_meets_only_dropped_documents_foretells_no_failure(project, without_word):
    without_word("river")
    blend = project.blend(project.write("a.jsonl", [*(f"river {number}" for number in range(20_000)), "kept"]))
    [planned], [inspected] = tokenblend.plan(blend).sources, preview(blend, 1, (), {})
    assert (planned.error, inspected.error) == (None, None)
    assert texts_of(project.source("a.jsonl")) == ["kept"]


def test_a_benchmark_takes_no_filter():
    own_keys = FILTERS.keys() & Entry.model_fields.keys()
    assert own_keys == FilterOptions.model_fields.keys()
    for key, value in {"min_document_tokens": 5, "where": "score > 1"}.items():
        with pytest.raises(ValueError, match=f"read whole, as text; remove `{key}`"):
            Benchmark.model_validate({"path": "a.jsonl", key: value})
