"""Rewords pydantic's findings to name the key, the line and the fix."""

from collections.abc import Callable, Mapping
from typing import Any

from pydantic import ValidationError

from tokenblend.spec import model
from tokenblend.spec.models import Teacher
from tokenblend.spec.outputs import Outputs, Trainer
from tokenblend.spec.scores import KeepBest, Score
from tokenblend.spec.source_options import Validation
from tokenblend.spec.values import Section
from tokenblend.spec.yaml_text import Place
from tokenblend.wording import did_you_mean

_SECTIONS: dict[str, type[Section]] = {
    "sources": model.Entry,
    "decontaminate": model.Benchmark,
    "validation": Validation,
    "keep_best": KeepBest,
    "scores": Score,
    "stages": model.Stage,
    "outputs": Outputs,
    **{name: Outputs.options_class(name) for name in Outputs.model_fields},
    "teacher": Teacher,
    "trainer": Trainer,
    "cluster": model.Cluster,
}
_EXAMPLES = {
    "tokenizer": "tokenizer: openai-community/gpt2",
    "output_dir": "output_dir: out/my-blend",
    "sources": "sources: [{path: data/*.jsonl, weight: 1}]",
    "model": "model: openai-community/gpt2",
    "name": "name: main",
    "by": "by: scores.NAME",
    "share": "share: 0.5",
    "type": "type: dask_jobqueue.SLURMCluster",
}
_EXPECTED = {
    "model_type": "expected keys with values, such as {key: value}",
    "dict_type": "expected keys with values, such as {key: value}",
    "list_type": "expected a list: start each item with `- `",
    "too_short": "expected at least one item",
    "string_too_short": "expected a value",
    "string_too_long": "expected a path of at most 8,192 characters",
    "string_type": "expected text",
    "decimal_parsing": "expected a number, such as 30 or 0.25",
    "decimal_type": "expected a number, such as 30 or 0.25",
}


_SPELLINGS = {
    "name": "expected a name that can be a file's: letters, digits, `-`, `_` and `.`, without spaces",
    "type": "expected a class with its module, such as dask_jobqueue.SLURMCluster",
}


def describe_mistakes(error: ValidationError, locate: Callable[[Place], str]) -> str:
    findings = error.errors(include_url=False)
    return "\n".join(f"{locate(finding['loc'])}: {_describe(finding)}" for finding in findings[:20])


def dotted(place: Place) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in place).lstrip(".")


def _unknown_key(place: Place, section: str | None) -> str:
    key, name = str(place[-1]), f"`{dotted(place)}`"
    if section in ("sources", "teacher", "trainer") and key in model.Blend.model_fields:
        return f"{name} belongs at the top of the file, without indentation."
    if key == "fields" and section in (None, "sources"):
        return f"{name} belongs to an output, as in `outputs: [{{records: {{fields: [answer]}}}}]`."
    homes = [home for home in ("sources", "trainer", "teacher") if key in _SECTIONS[home].model_fields]
    if homes and section in (None, "sources"):
        return f"{name} belongs under `{'` or `'.join(homes)}`."
    keys = (_SECTIONS[section] if section else model.Blend).model_fields
    return f"unknown key {name}. " + (did_you_mean(key, keys, "keys here") if keys else "This format has no options.")


def _describe(finding: Mapping[str, Any]) -> str:
    place, kind, value = finding["loc"], finding["type"], finding["input"]
    if kind == "extra_forbidden":
        parents = [step for step in place[:-1] if isinstance(step, str)]
        parents = parents[:1] if parents[:1] == ["scores"] else parents  # the next step is a name
        return _unknown_key(place, parents[-1] if parents else None)
    if kind == "missing":
        return f"`{dotted(place)}` is missing. Add a line such as `{_EXAMPLES[place[-1]]}`."
    expected = _EXPECTED.get(kind) or finding["msg"].removeprefix("Value error, ").replace(
        "Input should be", "expected"
    )
    if kind == "model_type" and place and place[-1] in _SECTIONS:
        required = [_EXAMPLES[key] for key, field in _SECTIONS[place[-1]].model_fields.items() if field.is_required()]
        expected = expected.replace("key: value", ", ".join(required) or "key: value")
    if kind == "string_pattern_mismatch":
        expected = _SPELLINGS.get(place[-1], expected)
    if isinstance(value, dict | list):  # not shown: it may hold secrets
        return f"`{dotted(place)}`: {expected}." if place else f"{expected}."
    found = "empty" if value is None else repr(str(value)[:80])
    return f"`{dotted(place)}` is {found}: {expected}."
