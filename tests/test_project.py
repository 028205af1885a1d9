"""The shape of the package: a small public surface, and docs that match it."""

import json
import re

import tokenblend
from support import ROOT
from tokenblend.cli.arguments import build_parser
from tokenblend.spec import model, models, outputs, source_options
from tokenblend.spec.values import Section


def test_the_public_names():
    names = "BlendFailed BlendFileError BlendPlan BlendResult SourcePlan SourceResult TokenblendError "
    names += "distillation_loss fit load plan prepare sweep"
    assert " ".join(name for name in tokenblend.__all__ if callable(getattr(tokenblend, name))) == names
    assert " ".join(name for name in dir(tokenblend) if not name.startswith("__")) == names


def test_the_json_schema_is_current():
    """`make schema` writes it."""
    assert json.loads((ROOT / "docs/blend.schema.json").read_text()) == model.Blend.model_json_schema()


def test_the_docs_name_every_key_and_flag():
    sections = [
        one
        for module in (model, models, outputs, source_options)
        for one in vars(module).values()
        if isinstance(one, type) and issubclass(one, Section)
    ]
    reference, commands = (ROOT / "docs/reference.md").read_text().split("\n## Commands\n")
    assert not {
        key for section in sections for key in section.model_fields if not re.search(rf"`[{{\w.]*\b{key}\b", reference)
    }
    parsers = build_parser()._subparsers._group_actions[0].choices.values()
    assert not {
        flag for parser in parsers for flag in re.findall(r"--[a-z-]+", parser.format_usage()) if flag not in commands
    }


def prose_of(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors_of(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose_of(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_links_of_the_docs_lead_to_a_file_and_a_heading():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose_of(page)):
            target = page.parent / name if name else page
            assert target.exists() and (not anchor or anchor in anchors_of(target)), f"{page.name}: {name}#{anchor}"


def test_the_architecture_names_modules_that_exist():
    folders = (ROOT / name for name in ("src", "cli", "flows", "tasks", "tests"))
    modules = [path.as_posix() for folder in folders for path in folder.rglob("*.py")]
    named = re.findall(r"`([a-z_/]+\.py)`", prose_of(ROOT / "docs/architecture.md"))
    assert named and not [name for name in named if not any(module.endswith(f"/{name}") for module in modules)]


def test_the_architectures_examples_are_those_that_tests_run():
    examples = re.findall(r"(?ms)^```python\n(.*?)^```", (ROOT / "docs/architecture.md").read_text())
    tests = [path.read_text() for path in ROOT.glob("tests/test_seam_*.py")]
    assert len(examples) == len(tests) == 3
    assert [example for example in examples if not any(example in test for test in tests)] == []
