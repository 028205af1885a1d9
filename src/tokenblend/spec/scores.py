"""Defines `scores`, and finds them in expressions. The field docstrings become the JSON Schema's descriptions."""

import os
from collections.abc import Collection, Iterator
from typing import Annotated, Self

import jinja2
from jinja2 import nodes
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from tokenblend.spec.code import FunctionName
from tokenblend.spec.filters import as_template, operands_of, path_of
from tokenblend.spec.models import ModelOptions
from tokenblend.spec.values import Count, Positive, Section, Text
from tokenblend.wording import did_you_mean

SCORES = "scores"
"""The name under which expressions and `fields` find them."""


def _check_name(name: str) -> str:
    if not name.isidentifier() or hasattr(dict, name):  # Jinja would read `scores.values` as the method
        raise ValueError("expected another name, of letters, digits and `_`, so that it can be written as scores.NAME")
    return name


def _number_as_text(value: object) -> object:
    return str(value) if type(value) is int else value


ScoreName = Annotated[str, AfterValidator(_check_name)]


class Score(ModelOptions):
    """A number for each document, for `where`, `keep_best` and `records`."""

    loss: Text | None = None
    """A causal model. The score is its mean loss, in nats a token of its own tokenizer."""
    classifier: Text | None = None
    """A model for sequence classification. The score is its one output, or the probability of `label`."""
    function: FunctionName | None = None
    """./file.py:function or package.module:function: a record in, a number or None out."""
    label: Annotated[Text | None, BeforeValidator(_number_as_text, json_schema_input_type=str | int | None)] = None
    """The name or number of one of the classifier's labels."""
    max_tokens: Annotated[Count, Field(ge=4)] = 1024
    """A model scores a document's first so many tokens, or as many as it can read."""

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        if len(self.given("loss", "classifier", "function")) != 1:
            raise ValueError("give exactly one of `loss`, `classifier` or `function`")
        stray = sorted(self.model_fields_set & {"max_tokens", *ModelOptions.model_fields})
        if self.function and stray:
            raise ValueError(f"`{stray[0]}` goes with a model, and not with a `function`; remove it")
        if self.label and not self.classifier:
            raise ValueError("`label` goes with `classifier`; remove it")
        if self.label and self.url and not self.label.isdecimal():
            raise ValueError("a server does not list its labels; give the number of `label`, counted from 0")
        if self.revision and os.path.isabs(self.model) and not self.url:
            raise ValueError("`revision` goes with a Hub id, and this model is a folder; remove it")
        return self

    @property
    def model(self) -> str:
        return self.loss or self.classifier or ""


class KeepBest(Section):
    by: Text
    """A Jinja expression over scores and fields. Higher is better."""
    share: Annotated[Positive, Field(le=1)]
    """The share of the documents to keep, of those that the other filters leave."""

    @model_validator(mode="after")
    def _reads_something(self) -> Self:
        if not paths_in(self.by):
            raise ValueError("`by` must be an expression of scores or fields, such as scores.small - scores.big")
        return self

    def __str__(self) -> str:
        return f"{{by: {self.by}, share: {self.share:g}}}"


def _parsed(expression: str) -> nodes.Node | None:
    try:
        body = jinja2.Environment().parse(as_template(expression)).body
    except (jinja2.TemplateError, RecursionError):
        return None
    match body:
        case [nodes.Output(nodes=[node])]:
            return node
    return None


def paths_in(expression: str) -> list[tuple[str | int, ...]]:
    """List the fields and scores that an expression reads. One that does not parse has none."""

    def within(node: nodes.Node) -> Iterator[tuple[str | int, ...]]:
        path = path_of(node)
        if path is None:
            yield from (inner for child in operands_of(node) for inner in within(child))
        else:
            yield path

    node = _parsed(expression)
    return list(dict.fromkeys(within(node))) if node else []


def scores_in(expression: str) -> list[str]:
    return [".".join(map(str, path[1:])) for path in paths_in(expression) if path[:1] == (SCORES,)]


def unknown_score(expression: str, names: Collection[str]) -> str | None:
    """Say what is wrong, if an expression reads a score that is not among the blend's `names`."""
    for name in scores_in(expression):
        if name not in names:
            hint = did_you_mean(name, names, "scores").removesuffix(".")
            return f"reads `{SCORES}.{name or '...'}`, which `scores` does not define. {hint}"
    return None


def split_where(where: str) -> tuple[str | None, str | None]:
    """Give what a record's fields must meet for `where` to hold, whatever its scores, and what is left to test then."""
    if not scores_in(where):
        return where, None
    # One that reads nothing, as `{each}` may leave it, cannot be a filter by itself.
    rest = [condition for condition in _conjuncts(where) if scores_in(condition) or not paths_in(condition)]
    return _without_scores(where), _joined(rest, "and")


def _without_scores(expression: str) -> str | None:
    """Weaken a condition until it reads no score. None means that any record may meet it."""
    if not scores_in(expression):
        return expression if paths_in(expression) else None
    node = _parsed(expression)
    if isinstance(node, nodes.And):
        return _joined(list(filter(None, map(_without_scores, _operands(expression, "and")))), "and")
    if isinstance(node, nodes.Or):
        choices = list(map(_without_scores, _operands(expression, "or")))
        return _joined(list(filter(None, choices)), "or") if all(choices) else None
    return None


def _conjuncts(expression: str) -> list[str]:
    if not isinstance(_parsed(expression), nodes.And):
        return [expression]
    return [inner for operand in _operands(expression, "and") for inner in _conjuncts(operand)]


def _operands(expression: str, operator: str) -> list[str]:
    """Cut an expression at its outermost operator, which is known. Jinja cannot turn its nodes back into text."""
    operands, depth = [""], 0
    for _, kind, text in list(jinja2.Environment().lex(f"{{{{ {expression} }}}}"))[1:-1]:
        if kind == "operator":
            depth += (text in "([{") - (text in ")]}")
        if (kind, text, depth) == ("name", operator, 0) and not operands[-1].rstrip().endswith("."):
            operands.append("")
        else:
            operands[-1] += text
    if len(operands) == 1:  # all of it is in parentheses
        return _operands(expression.strip()[1:-1], operator)
    return [operand.strip() for operand in operands]


def _joined(conditions: list[str], operator: str) -> str | None:
    if len(conditions) < 2:
        return conditions[0] if conditions else None
    return f" {operator} ".join(f"({condition})" for condition in conditions)
