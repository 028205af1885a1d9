"""What is counted of truncated documents, and of a run whose stages repeat a source."""

import re

import pytest

from support import expected_ids, ids_of, texts
from tokenblend.fs.folder import Folder
from tokenblend.limits import LIMITS
from tokenblend.tools.copy import copy
from tokenblend.tools.gc_names import own_files

LIMIT = 12
TEXTS = [f"{n}" + " word" * (8 + n % 5) for n in range(200)]
"""A fifth are exactly as long as the limit, and two fifths longer."""
CUT = {ids[0] for ids in expected_ids(TEXTS) if len(ids) > LIMIT}


def source(project):
    return {"name": "a", "path": project.write("a.jsonl", TEXTS), "max_document_tokens": LIMIT}


def cells(page, title):
    return [int(cell.replace(",", "")) for cell in re.findall(rf'data-title="{title}">([\d,]+)<', page.read_text())]


@pytest.mark.parametrize("keys", [{"target_documents": 30}, {"target_tokens": 5000, "max_epochs": 4}])
@pytest.mark.parametrize("sampling", ["spread", "quick"])
def test_truncated_counts_the_written_documents_that_were_cut(project, keys, sampling):
    [result] = project.run(source(project), validation={"documents": 20}, sampling=sampling, **keys).sources
    cut = sum(ids[0] in CUT for ids in ids_of(result))
    assert 0 < cut < sum(len(ids) == LIMIT for ids in ids_of(result))
    assert result.truncated == project.manifest()["sources"][0]["counts"]["truncated"] == cut
    assert cells(project.out / "report.html", "Truncated") == [cut]


def test_a_segment_that_is_tokenized_in_blocks_counts_the_same(project, monkeypatch):
    monkeypatch.setattr(LIMITS, "large_segment_bytes", 1024)
    monkeypatch.setattr(LIMITS, "line_group_bytes", 700)
    assert project.source(source(project)).truncated == len(CUT)


def test_an_export_says_that_its_counts_include_repeats(project):
    pairs = project.write("a.jsonl", [{"q": "Why?", "a": f"{n}" + " word" * 30} for n in range(30)])
    pairs = {"path": pairs, "prompt_field": "q", "response_field": "a"}
    result = project.run(pairs, target_documents=51, max_epochs=2, outputs={"hf": {"seq_length": 34}})
    assert any("(51 truncated and 0 dropped, counting repeats)" in warning for warning in result.warnings)
    page = project.out / "report.html"
    assert (cells(page, "Written"), cells(page, "Truncated")) == ([30], [])
    assert cells(page, "Documents, with repeats") == cells(page, "Of these, truncated") == [51]


def test_totals_over_stages_count_a_document_once(project):
    stages = [{"name": name, "target_tokens": 3000} for name in ("one", "two", "three")]
    other = project.write("b.jsonl", texts(300))
    result = project.run(source(project), other, stages=stages, max_epochs=4, validation={"documents": 20})
    seen, repeated = set(), []
    for stage in result.stages:
        own = {tuple(ids) for one in stage.sources for ids in ids_of(one)}
        repeated.append(sum(map(len, own & seen)))
        seen |= own
    distinct, total = set(map(tuple, ids_of(result.sources[0]))), result.sources[0]
    assert (total.documents, total.tokens) == (180, sum(map(len, distinct)))
    assert total.truncated == sum(ids[0] in CUT for ids in distinct)
    assert result.tokens == project.manifest()["tokens"] == sum(map(len, seen))
    page = project.out / "report.html"
    assert cells(page, "Of these, in earlier stages") == repeated and repeated[2] > repeated[1] > repeated[0] == 0
    assert cells(page, "Prepared tokens")[-3:] == [total.tokens, result.sources[1].tokens, result.tokens]

    copy(str(project.out), str(project.root / "copy"))
    for folder in (project.out, project.out / "current", project.root / "copy"):
        links = re.findall(r'href="([^"]+)"', (folder / "report.html").read_text())
        assert "stages/three/report.html" in links and all((folder / link).is_file() for link in links)
    version = Folder(str((project.out / "current").resolve()))
    assert sorted(own_files(version, "versions")) == sorted(version.files())
