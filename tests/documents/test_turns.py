"""Which characters of a conversation are trained on, and what is noticed, under small templates."""

import json

import pytest

from tokenblend.documents.chat.template import Template

from .chat_support import TOOLS, assistant, call, render, result, spans_of, user

END = "<|im_end|>"
CALLS = "{% for c in m.tool_calls or [] %}({{ c.function.name }} {{ c.function.arguments | tojson }}){% endfor %}"
CALLED = f'(forecast {{"city": "Oslo"}}){END}'
ROUND = [user("Rain?"), assistant("", tool_calls=[call("Oslo")]), result("dry"), assistant("No.")]


def chatml(body="{{ m.content }}" + CALLS, loop="messages"):
    turn = f"<|im_start|>{{{{ m.role }}}}\n{body}{END}\n"
    return f"{{% for m in {loop} %}}{turn}{{% endfor %}}{{{{ '<|im_start|>assistant\n' if add_generation_prompt }}}}"


def trained(template, record, **options):
    [rendered], _ = render(template, record, **options)
    return spans_of(rendered)


@pytest.mark.parametrize("text", ["assistant", "a", END, "<|im_start|>assistant\nx", "`^~1;", "", '"\\'])
@pytest.mark.parametrize("body", ["{{ m.content }}", "{{ m.content | tojson }}"])
def test_what_a_message_says_does_not_move_its_turn(text, body):
    said = json.dumps(text) if "tojson" in body else text
    assert trained(chatml(body), [user(text), assistant(text)] * 2) == [said + END] * 2


def test_a_template_that_depends_on_what_is_said():
    template = chatml("{{ m.content }} [{{ m.content | length }}]")
    assert trained(template, [user("a"), assistant("bc")]) == [f"bc [2]{END}"]


def test_the_number_of_renderings_does_not_grow_with_the_turns(monkeypatch):
    trained(chatml(), ROUND)
    renderings, original = [], Template.render
    monkeypatch.setattr(Template, "render", lambda *given, **keys: renderings.append(1) or original(*given, **keys))
    assert (trained(chatml(), ROUND * 50), len(renderings)) == ([CALLED, f"No.{END}"] * 50, 2)


def test_turns_that_only_the_next_header_ends():
    template = (
        "{% for m in messages %}<{{ m.role }}>\n{{ m.content }}{% endfor %}{{ '<assistant>' if add_generation_prompt }}"
    )
    [rendered], tally = render(template, [user("a"), assistant("b"), user("c"), assistant("d")])
    assert (spans_of(rendered), list(tally.findings)) == (["\nb<user>", "\nd"], ["no_last_stop"])


def test_tools_that_move_to_the_last_question():
    template = (
        "{% set asked = messages | selectattr('role', 'eq', 'user') | list %}{% for m in messages %}"
        "{% if m.role == 'user' %}{{ tools | tojson if m == asked[-1] }}[ASK]{{ m.content }}[/ASK]"
        "{% elif m.role == 'tool' %}[GOT]{{ m.content }} {{ m.tool_call_id }}[/GOT]"
        "{% else %}{{ m.content }}" + CALLS + "{{ eos_token }}{% endif %}{% endfor %}"
    )
    record = {"messages": [*ROUND, user("Rain?"), assistant("Still no.")], "tools": TOOLS}
    assert trained(template, record) == [CALLED, f"No.{END}", f"Still no.{END}"]


def test_a_template_that_wraps_answers_and_always_ends_in_a_header():
    template = (
        "{% for m in messages %}<turn><{{ m.role }}>{% if m.tool_calls %}<act>" + CALLS + "</act>"
        "{% elif m.role == 'assistant' %}<say>{{ m.content }}</say>{% else %}{{ m.content }}{% endif %}</turn>"
        "{% endfor %}<turn><assistant>"
    )
    spans = trained(template, [*ROUND, user("Sure?"), assistant("Yes.")])
    assert spans == [f"<act>{CALLED[:-10]}</act></turn>", "<say>No.</say></turn>", "<say>Yes.</say></turn>"]


def test_the_assistant_may_speak_first_where_a_question_is_required():
    template = "{{ raise_exception('ask') if 'user' not in messages | map(attribute='role') }}" + chatml()
    assert trained(template, [assistant("Hi."), user("a"), assistant("b")]) == [f"Hi.{END}", f"b{END}"]


def test_generation_marks_around_a_question_are_not_followed():
    template = "{% generation %}" + chatml() + "{% endgeneration %}"
    assert trained(template, [user("a"), assistant("b")]) == [f"b{END}"]


@pytest.mark.parametrize(
    "flag",
    [
        {"weight": 0},
        {"loss_weight": 0.0},
        {"training": False},
        {"loss_mask": "0"},
        {"masked": True},
        {"weight": -1},
        {"label": False},
        {"has_loss": False},
        {"learn": False},
    ],
)
@pytest.mark.parametrize(
    "body",
    [
        "{{ m.content }}",
        "{% generation %}{{ m.content if m.role == 'assistant' }}{% endgeneration %}"
        "{{ m.content if m.role == 'user' }}",
    ],
)
def test_a_flagged_turn_is_context_only(flag, body):
    [span] = trained(
        chatml(body), [user("a"), assistant("wrong", **flag), user("c"), assistant("right", weight=1, masked=False)]
    )
    assert span.removesuffix(END) == "right"


ARGUMENTS = '{"city": "Oslo"}'
SPELLINGS = {
    "legacy": [
        assistant(None, function_call={"name": "forecast", "arguments": ARGUMENTS}),
        result("dry") | {"role": "function"},
    ],
    "flat": [assistant("", tool_calls=[{"name": "forecast", "args": {"city": "Oslo"}}]), result("dry")],
    "sharegpt": [
        {"from": "function_call", "value": json.dumps(call("Oslo")["function"])},
        {"from": "observation", "value": "dry"},
    ],
    "parts": [
        assistant([{"type": "tool_use", "id": "1", "name": "forecast", "input": {"city": "Oslo"}}]),
        user([{"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "dry"}]}]),
    ],
    "parts with values": [
        assistant([{"type": "tool_call", "value": json.dumps(call("Oslo")["function"])}]),
        {"role": "tool", "content": [{"type": "tool_response", "value": "dry"}]},
    ],
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_other_spellings_of_calls_and_roles(spelling):
    messages = [{"role": "Human", "content": "Rain?"}, *SPELLINGS[spelling], {"role": "model", "content": "No."}]
    (expected, rendered), tally = render(chatml(), ROUND, messages)
    assert (rendered.text, spans_of(rendered), tally.findings) == (expected.text, [CALLED, f"No.{END}"], {})


@pytest.mark.parametrize(
    "body",
    [
        "{{ m.content }}{% for c in m.tool_calls %}"
        "{{ '(' + c.function.name + ' ' + c.function.arguments + ')' }}{% endfor %}",
        "{% if m.content is defined %}{{ m.content }}{% else %}" + CALLS + "{% endif %}",
    ],
    ids=["arguments as text", "calls only without content"],
)
def test_a_call_takes_the_form_that_the_template_needs(body):
    assert trained(chatml(body), [user("a"), assistant(None, tool_calls=[call("Oslo")])]) == [CALLED]


@pytest.mark.parametrize("body", ["m.content | trim", "m.content if m.content is string", "m.content + ''"])
def test_content_as_parts(body):
    parts = [{"type": "text", "text": "Two "}, {"type": "text", "value": "parts."}]
    assert trained(chatml(f"{{{{ {body} }}}}"), [user(parts[:1]), assistant(parts)]) == [f"Two parts.{END}"]


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning", "thinking"])
@pytest.mark.parametrize(("mode", "thought"), [("auto", "hm"), ("inline", "<think>\nhm\n</think>\n"), ("strip", "")])
def test_every_name_of_reasoning(key, mode, thought):
    template = chatml("{{ m.thinking }}{{ m.content }}")
    assert trained(template, [user("a"), assistant("b", **{key: "hm"})], reasoning=mode) == [f"{thought}b{END}"]


def test_what_lies_beside_the_turns():
    developer = [{"role": "developer", "content": "Be kind."}, user("a"), assistant("b")]
    beside = {"system": "Be kind.", "messages": developer[1:], "chat_template_kwargs": {"mood": "calm"}}
    (one, other), _ = render("{{ mood }}" + chatml(), developer, beside)
    assert one.text.startswith("<|im_start|>system\nBe kind.") and other.text == f"calm{one.text}"


@pytest.mark.parametrize(
    ("template", "messages", "kind"),
    [
        (chatml("{{ m.content }}"), ROUND, "lost_call"),
        (chatml(loop="messages if m.role != 'tool'"), [*ROUND[:2], result("No."), ROUND[3]], "lost_text"),
        (chatml("{{ m.content[:16] }}"), [user("a"), assistant("far too long an answer")], "lost_text"),
        (chatml("{{ m.content.split('</think>')[-1] }}"), [user("a"), assistant("b", thinking="b")], "lost_reasoning"),
        (chatml(), [user([{"type": "image"}, {"type": "text", "text": "a"}]), assistant("b")], "lost_part"),
    ],
)
def test_what_is_left_out_is_noticed(template, messages, kind):
    earlier_reasoning = [user("a"), assistant("b", thinking="t"), user("Who?"), assistant("Me.")]
    fine = earlier_reasoning if kind == "lost_reasoning" else earlier_reasoning[2:]
    kept, tally = render(template, fine, messages)
    assert ([one.line for one in kept], tally.dropped, tally.findings[kind].line) == ([0], {"not_rendered": 1}, 1)
    kept, tally = render(template, fine, messages, unrendered="keep")
    assert (len(kept), list(tally.findings)) == (2, [f"{kind}:kept"])


def test_a_conversation_of_a_known_shape_is_still_checked():
    template = chatml("{{ m.content if 'secret' not in m.content }}")
    kept, tally = render(template, *([user("a"), assistant(text)] for text in ("b", "longer", "a secret")))
    assert ([spans_of(one) for one in kept], tally.dropped) == ([[f"b{END}"], [f"longer{END}"]], {"not_rendered": 1})
