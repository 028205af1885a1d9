"""The shape of the package: a small public surface, and docs that match it."""

import json
import re

import tokenblend
from support import ROOT
from tokenblend.cli.arguments import build_parser
from tokenblend.spec import model, outputs, source_options
from tokenblend.spec.values import Section


def test_the_public_names():
    names = "BlendFailed BlendFileError BlendPlan BlendResult SourcePlan SourceResult TokenblendError "
    names += "fit load plan prepare sweep"
    assert " ".join(name for name in tokenblend.__all__ if callable(getattr(tokenblend, name))) == names
    assert " ".join(name for name in dir(tokenblend) if not name.startswith("__")) == names


def test_the_json_schema_is_current():
    """`make schema` writes it."""
    assert json.loads((ROOT / "docs/blend.schema.json").read_text()) == model.Blend.model_json_schema()


def test_the_docs_name_every_key_and_flag_and_their_links_lead_somewhere():
    sections = [
        one
        for module in (model, outputs, source_options)
        for one in vars(module).values()
        if isinstance(one, type) and issubclass(one, Section)
    ]
    reference = "".join((ROOT / f"docs/{page}.md").read_text() for page in ("blend-file", "outputs"))
    commands = (ROOT / "docs/commands.md").read_text()
    assert not {
        key for section in sections for key in section.model_fields if not re.search(rf"`[{{\w.]*\b{key}\b", reference)
    }
    parsers = build_parser()._subparsers._group_actions[0].choices.values()
    assert not {
        flag for parser in parsers for flag in re.findall(r"--[a-z-]+", parser.format_usage()) if flag not in commands
    }
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        assert not [
            link
            for link in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
            if not (page.parent / link).exists()
        ]
