"""Every template that trl ships, against `apply_chat_template` and a table of each family's stop tokens."""

import json
import re

import pytest

from support import SMOL, reference
from tokenblend.documents.chat.template import TEMPLATE_DATE

from .chat_support import TOOLS, TRL_TEMPLATES, VARIABLES, assistant, call, render, result, shown, spans_of, user

NAMES = sorted(file.stem for file in TRL_TEMPLATES.glob("*.jinja"))
QUICK = ("qwen3", "gptoss", "gemma4_v10", "glm4moe", "llama3_1", "deepseekv3", "mistral", "idefics3", "qwen3_training")
STOPS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": ["<\uff5cend\u2581of\u2581sentence\uff5c>"],
    "gemma4|diffusion_gemma": ["<turn|>", "<|tool_response>"],
    "gemma": ["<end_of_turn>"],
    "glm": ["<|user|>", "<|observation|>"],
    "gptoss": ["<|end|>", "<|return|>", "<|call|>"],
    "idefics|smolvlm": ["<end_of_utterance>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["</assistant>"],
    "llama3": ["<|eot_id|>"],
    "llava": ["</s>"],
    "mistral": ["</s>", "<|im_end|>"],
    "muse": ["<|eot|>"],
    "phi3|phi4_mini": ["<|end|>"],
    "": ["<|im_end|>"],
}
UNMARKED_REASONING = ("laguna_training", "laguna_v2_training", "qwen3_5_nothink_training")
THINKING = {"reasoning_content": "THOUGHT1"}, {"reasoning_content": "THOUGHT2"}
ASKED = [user("USER1"), assistant("", tool_calls=[call("ARG1")]), result("TOOL1")]
CONVERSATIONS = {
    "plain": [user("USER1"), assistant("ANSWER1")],
    "system": [{"role": "system", "content": "SYSTEM1"}, user("USER1"), assistant("ANSWER1")],
    "turns": [user(" USER1\n"), assistant("ANSWER1 é\n"), user("USER2"), assistant("ANSWER2"), user("USER3")],
    "reasoning": [
        user("USER1"),
        assistant("ANSWER1", **THINKING[0]),
        user("USER2"),
        assistant("ANSWER2", **THINKING[1]),
    ],
    "call": ASKED[:2],
    "tools": [*ASKED, assistant("ANSWER1"), user("USER2"), assistant("ANSWER2")],
    "call with text": [ASKED[0], assistant("ANSWER1", tool_calls=[call("ARG1")]), ASKED[2], assistant("ANSWER2")],
    "call with reasoning": [ASKED[0], ASKED[1] | THINKING[0], ASKED[2], assistant("ANSWER1", **THINKING[1])],
    "two rounds": [*ASKED, assistant("", tool_calls=[call("ARG2", 2)]), result("TOOL2", 2), assistant("ANSWER1")],
    "two calls": [
        user("USER1"),
        assistant("", tool_calls=[call("ARG1"), call("ARG2", 2)]),
        result("TOOL1"),
        result("TOOL2", 2),
        assistant("ANSWER1"),
    ],
}
WORDS = re.compile(r"(USER|SYSTEM|TOOL|ANSWER|THOUGHT|ARG)\d")


def by_transformers(name, template, messages, tools, mode):
    messages = json.loads(json.dumps(messages))
    for message in messages:
        if mode != "native" and (thought := message.pop("reasoning_content", None)) and mode == "inline":
            message["content"] = f"<think>\n{thought}\n</think>\n{message['content']}"
        if name.startswith("gptoss") and "reasoning_content" in message:  # older `transformers` does not rename it
            message["thinking"] = message["reasoning_content"]
        if re.match(r"idefics|llava|smolvlm(_training)?$", name):
            message["content"] = [{"type": "text", "text": message["content"]}]
    options = {"chat_template": template, "tokenize": False, "strftime_now": TEMPLATE_DATE.strftime, **VARIABLES}
    try:
        return reference(SMOL).apply_chat_template(messages, tools=tools, **options)
    except Exception:
        return None


def problems(name, template, messages, mode):
    tools = TOOLS if any("tool_calls" in message for message in messages) else None
    expected = [
        by_transformers(name, template, messages, tools, one) for one in mode.replace("auto", "native inline").split()
    ]
    kept, tally = render(template, {"messages": messages, "tools": tools}, reasoning=mode, unrendered="keep")
    if not kept:
        yield from [f"refused: {tally.bad}"] if expected[0] else []
        return
    [rendered] = kept
    text, marked = rendered.text, shown(rendered)
    if expected[0] and text not in expected:
        yield f"other text: {text!r}"
    is_trained = [any(start <= at < end for start, end in rendered.trained) for at in range(len(text))]
    stops = next(stops for family, stops in STOPS.items() if re.match(family, name))
    for word in WORDS.finditer(text):
        if word[1] == "THOUGHT" and name in UNMARKED_REASONING:
            yield from [] if "outside_generation" in tally.findings else ["no warning of untrained reasoning"]
        elif set(is_trained[word.start() : word.end()]) != {word[1] in ("ANSWER", "THOUGHT", "ARG")}:
            yield f"wrong mask on {word[0]}: {marked[-500:]!r}"
        stop = re.search("|".join(map(re.escape, stops)), text[word.end() :])
        if stop and "<|turn>" in text[word.end() : word.end() + stop.end()]:  # DiffusionGemma leaves this turn open
            continue
        if word[1] in ("ANSWER", "ARG") and stop and not all(is_trained[word.end() : word.end() + stop.end()]):
            yield f"not trained from {word[0]} through the stop token: {marked[-500:]!r}"
    for span in spans_of(rendered):
        if re.search(r"\b(user|system|ipython|environment)\b(?!\|>)", span.replace("to=user", "")):
            yield f"another role's header is trained: {span!r}"
    said = {word[0] for word in WORDS.finditer(json.dumps(messages)) if word[1] != "THOUGHT"}
    said |= {"THOUGHT2"} if mode != "strip" and "THOUGHT2" in json.dumps(messages) else set()
    is_incomplete = any(word not in text for word in said) or bool(tools and "Weather" not in text)
    if is_incomplete != any(kind.startswith("lost_") for kind in tally.findings):
        yield f"findings {list(tally.findings)} for {marked[-500:]!r}"


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in NAMES]
)
def test_text_and_mask(name):
    template = (TRL_TEMPLATES / f"{name}.jinja").read_text()
    found = [
        f"{name}, {kind}, {mode}: {problem}"
        for kind, messages in CONVERSATIONS.items()
        for mode in (("auto", "native", "inline", "strip") if "reasoning" in kind else ("native",))
        for problem in problems(name, template, messages, mode)
    ]
    assert not found, "\n".join(found)


def test_gpt_oss_gets_reasoning_in_its_own_channel_and_inline_is_warned_of():
    template = (TRL_TEMPLATES / "gptoss.jinja").read_text()
    [rendered], tally = render(template, CONVERSATIONS["reasoning"])
    assert not tally.findings and spans_of(rendered) == [
        "<|channel|>final<|message|>ANSWER1<|end|>",
        "<|channel|>analysis<|message|>THOUGHT2<|end|><|start|>assistant<|channel|>final<|message|>ANSWER2<|return|>",
    ]
    tagged = [*CONVERSATIONS["reasoning"][:3], assistant("<think>\nTHOUGHT2\n</think>\nANSWER2")]
    assert render(template, tagged)[0][0].text == rendered.text
    assert "THOUGHT" not in render(template, tagged, reasoning="strip")[0][0].text
    assert list(render(template, CONVERSATIONS["reasoning"], reasoning="inline")[1].findings) == ["think_in_answer"]
