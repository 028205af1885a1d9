"""Templates render as in `transformers`, and within a budget."""

import pytest

from support import SMOL, reference
from tokenblend.documents.chat.template import Template
from tokenblend.documents.records import BadRecordError
from tokenblend.errors import DataError

MESSAGES = [{"role": "user", "content": " é<b> ", "items": [1, 2]}, {"role": "assistant", "content": "two\nlines"}]


def rendered(source, messages=MESSAGES):
    return Template(source, {}).render(messages, None)


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages | tojson }} {{ messages[0] | tojson(indent=2, sort_keys=true, ensure_ascii=true) }}",
        "{% for m in messages %}\n  {% if loop.first %}{% continue %}{% endif %}\n{{ 1 }}{% break %}{% endfor %}\n",
        "{% for m in messages if m.role != 'user' %}{{ loop.index }}/{{ loop.length }}{% else %}none{% endfor %}",
        "{% set n = 1 %}{% generation %}\n{% set n = 2 %}{{ n }}{% endgeneration %}{{ n }}",
        "{% set ns = namespace(a=[], self=1) %}{% set ns.a = ns.a + [(1, 'x')] %}{{ ns.a }}{{ ns.b is defined }}",
        "{{ dict(a=1) }}{{ dict.fromkeys('ab', 2) }}{{ {'k': messages[0].role} }}{{ 2 ** 5 * 3 % 7 + 0.5 }}",
        "{{ messages[0].items() | list }}{{ messages[0]['items'] }}{{ messages[0].nothing }}{{ none }}",
        "{{ '%5s' % 'a' }}{{ '{:>4}{}'.format(1, 'b') }}{{ '-'.join(messages | map(attribute='role')) }}",
        "{{ messages[1].content | indent(2) | replace('two', 'a' ~ 1) }}{{ [1, 2, 3] | batch(2) | list }}",
        "{% macro f(a) %}{{ a }}{{ varargs }}{{ caller() }}{% endmacro %}{% call f(1, 2) %}in{% endcall %}",
        "{% for a, b in [(1, [(2, [])])] recursive %}{{ a }}{{ loop(b) }}{% endfor %}{{ range(3) | sum }}",
    ],
)
def test_the_text_equals_that_of_transformers(source):
    assert rendered(source) == reference(SMOL).apply_chat_template(MESSAGES, chat_template=source, tokenize=False)


@pytest.mark.parametrize(
    "source",
    [
        "{{ ns.__dict__.items() }}",
        "{{ ns['__class__'].mro() }}",
        "{{ (ns | attr('__init__'))(a=2) }}",
        "{{ '{0.__init__.__globals__}'.format(ns) }}",
        "{% set ns.__class__ = 1 %}",
    ],
)
def test_a_namespace_shows_only_its_values(source):
    with pytest.raises(BadRecordError, match=r"unsafe|private name"):
        rendered("{% set ns = namespace(a=1) %}" + source)


def doubling(start, step):
    return f"{{% set ns = namespace(x={start}) %}}{{% for _ in range(99) %}}{{% set ns.x = {step} %}}{{% endfor %}}"


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% for a in range(99999) %}{% for b in range(99999) if false %}{% endfor %}{% endfor %}",
        "{% for a in range(99999) %}{% set b = range(99999) | list %}{% endfor %}",
        "{{ range(10 ** 9) }}",
        "{{ 'a' * 10 ** 11 }}",
        "{{ 10 ** 11 * [1] }}",
        "{{ 9 ** (9 ** 9) }}",
        *(doubling("'ab'", step) for step in ("ns.x + ns.x", "ns.x ~ ns.x", "[ns.x, ns.x]", "dict(a=ns.x, b=ns.x)")),
        *(doubling("'aa'", step) for step in ("ns.x.replace('a', ns.x)", "ns.x | join(ns.x)", "ns.x.join(ns.x)")),
        doubling("3", "ns.x * ns.x"),
        doubling("[1]", "ns.x + ns.x"),
        "{% macro f(n) %}{{ f(n) }}{% endmacro %}{{ f(1) }}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "{% set big = 'a' * 10 ** 7 %}{% for a in range(99999) %}{{ big[1:] }}{% endfor %}",
        "{{ range(99999) | map(attribute='a', default='a' * 10 ** 6) | list }}",
        *(f"{{{{ {wide} }}}}" for wide in ("'a' | center(10 ** 11)", "'a'.zfill(10 ** 11)", "'%99999999999d' % 1")),
        *(f"{{{{ {wide} }}}}" for wide in ("'{:{}}'.format(1, 10 ** 11)", "[1] | tojson(indent=10 ** 11)")),
    ],
)
def test_a_runaway_template_fails_the_source_by_count_and_not_by_the_clock(source):
    with pytest.raises(DataError, match=r"the chat template (takes over|makes a|calls itself|asks for a range)"):
        rendered(source)


def test_the_budget_grows_with_the_conversation():
    every_pair = "{% for a in messages %}{% for b in messages %}{% endfor %}{% endfor %}{{ messages[0].content * 2 }}"
    messages = [{"role": "user", "content": "a" * 10_000_000}] + [{"role": "user", "content": ""}] * 1100
    assert len(rendered(every_pair, messages)) == 20_000_000
