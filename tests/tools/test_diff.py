"""`diff`, and what a run says when it replaces a version."""

import json
import shutil
from collections import Counter

import pytest

from support import run_steps, texts, texts_of
from tokenblend.cli.main import main
from tokenblend.limits import LIMITS
from tokenblend.tasks.artifacts import describe_result
from tokenblend.tools.copy import copy
from tokenblend.tools.diff import diff


@pytest.fixture
def sources(project):
    project.write("web/a.jsonl", texts(100, "web") + ["twice"] * 2)
    project.write("web/b.jsonl", texts(100, "more"))
    project.write("code.jsonl", texts(100, "code"))
    return {"path": "web"}, {"path": "code.jsonl"}


def folder_of(result):
    return f"{result.output_dir}/versions/{result.version}"


def in_common(a, b, split="train"):
    counts = (Counter(text for source in sources for text in texts_of(source, split)) for sources in (a, b))
    return (next(counts) & next(counts)).total()


@pytest.mark.parametrize("in_memory", [1 << 21, 16])
def test_documents_in_common_are_those_that_the_files_share(project, sources, monkeypatch, in_memory):
    monkeypatch.setattr(LIMITS, "compared_at_once_documents", in_memory)
    a = project.run(*sources, target_tokens=8000, validation={"documents": 30})
    renamed = sources[1] | {"name": "programs"}
    b = project.run(sources[0], renamed, target_tokens=12000, seed=1, validation={"documents": 30})
    found = diff(folder_of(a), folder_of(b))
    assert 0 < found.common_documents == in_common(a.sources, b.sources) < found.a.documents
    assert 0 < found.common_valid_documents == in_common(a.sources, b.sources, "valid") < 60
    assert found.a.valid_documents == found.b.valid_documents == 60
    by_source = {one.name: one.common_documents for one in found.sources}
    assert by_source == {"web": in_common(a.sources[:1], b.sources[:1]), "code": 0, "programs": 0}


def test_a_run_says_what_changed_in_the_words_of_diff(project, sources, capsys):
    a = project.run(*sources, target_tokens=2000)
    assert not a.changes and not run_steps(project.root / "blend.yaml").changes
    project.write("web/c.jsonl", texts(5, "new"))
    project.write("web/a.jsonl", texts(90, "web"))
    (project.root / "web/b.jsonl").unlink()
    changed = sources[0] | {"weight": 3, "incomplete": "allow"}
    b = project.run(changed, sources[1], target_tokens=4000, min_document_tokens=3)
    web = [result.sources[0] for result in (a, b)]
    assert b.changes == [
        "`target_tokens` 2,000 -> 4,000.",
        "web, code: `min_document_tokens` none -> 3.",
        'web: `incomplete` "fail" -> "allow".',
        f"web: weight 50.00% -> 75.00%, tokens {web[0].tokens:,} -> {web[1].tokens:,}, "
        f"documents {web[0].documents} -> {web[1].documents}.",
        "web: 1 input file added: c.jsonl.",
        "web: 1 input file removed: b.jsonl.",
        "web: 1 input file changed: a.jsonl.",
        "code: weight 50.00% -> 25.00%.",
    ]
    assert main(["diff", folder_of(a), str(project.out)]) == 0
    printed = capsys.readouterr().out
    assert all(
        change in printed and change.replace("`", "") in describe_result(b).replace("`", "") for change in b.changes
    )
    assert main(["diff", folder_of(a), str(project.out), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["changes"] == b.changes and found["sources"][0]["files"]["added"] == ["c.jsonl"]
    assert [(one["same_tokens"], one["same_validation"]) for one in found["sources"]] == [(False, True), (True, True)]
    assert found["options"][0] == {"key": "target_tokens", "of": [], "a": 2000, "b": 4000}


def test_changes_behind_the_same_keys(project):
    chats = [{"messages": [{"role": "user", "content": t}, {"role": "assistant", "content": "yes"}]} for t in texts(9)]
    template = (
        "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    )
    chat = {"path": project.write("chat.jsonl", chats), "content_field": "messages", "chat_template": "t.jinja"}
    for name, content in {"t.jinja": template.encode(), "ids.txt": b"", "a.jsonl": ["one two"]}.items():
        project.write(name, content)
    project.run(chat, "a.jsonl", exclude="ids.txt", max_epochs=1000)
    edits = {"t.jinja": template.replace(";", "!").encode(), "ids.txt": b"0" * 16, "a.jsonl": ["two one"]}
    for name, content in edits.items():
        project.write(name, content)
    changes = run_steps(project.root / "blend.yaml").changes
    assert {
        "`exclude`: 1 id added, 0 removed.",
        "chat: its chat template was edited.",
        "a: as many tokens, but other ones or another loss mask.",
        "a: 1 input file changed or touched: a.jsonl.",
    } <= set(changes)


@pytest.mark.slow
def test_stages_and_copies(project, sources):
    main_stage = {"name": "main", "target_tokens": 2000}
    a = project.run(*sources, stages=[main_stage, {"name": "end", "target_tokens": 1000}])
    copy(str(project.out), str(project.root / "copy"))
    b = project.run(*sources, stages=[main_stage, {"name": "end", "target_tokens": 1000, "weights": {"code": 3}}])
    assert b.changes[0] == "Stage end: weight of web 50.00% -> 25.00%, weight of code 50.00% -> 75.00%."
    stages = diff(f"{project.out}/stages/main", f"{project.out}/stages/end")
    assert stages.common_documents == 0 < stages.b.documents
    shutil.rmtree(project.store)
    same = diff(str(project.root / "copy"), str(project.root / "copy"))
    assert not same.changes and same.common_documents == sum(one.documents for one in a.sources)
    lost = diff(str(project.root / "copy"), str(project.out))
    assert lost.changes == b.changes and lost.common_documents is None and "are missing" in lost.warnings[0]


@pytest.mark.parametrize("damaged", ["config.yaml", "inputs.jsonl.gz"])
def test_a_damaged_version_does_not_keep_the_next_from_being_published(project, sources, damaged):
    project.run(*sources)
    (project.out / "current" / damaged).write_bytes(b"\0")
    result = project.run(*sources, target_tokens=500)
    assert result.changed and damaged in result.changes[0]
