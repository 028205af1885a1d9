"""The wording of the warnings about records. Chunks store only each finding's kind, count, line and detail."""

import json

_LOSSES = {
    "lost_text": "the chat template left out the text of a `{detail}` message",
    "lost_call": "the chat template left out a tool call",
    "lost_reasoning": "the chat template removed the last turn's reasoning",
    "lost_part": "a message has a part that is not text (`{detail}`)",
}
_LOSS_FIXES = {
    "lost_reasoning": "Use a `chat_template` that keeps it, or set `reasoning_content: strip`",
    "lost_part": "Only text can be tokenized",
}
_OTHERS = {
    "arguments_ignored": ("the chat template left out a tool call's arguments", "Check `chat_template`."),
    "tools_ignored": ("the chat template left out the tool definitions", "Use a `chat_template` that takes tools."),
    "think_in_answer": (
        "<think> text is trained as part of the answer, though the chat template has its own place for reasoning",
        "Keep reasoning in each message's `reasoning_content`, and set `reasoning_content: native`.",
    ),
    "no_last_stop": (
        "the chat template puts no stop token after the last turn, so only earlier turns teach the model to stop",
        "Use a `chat_template` that closes the last turn.",
    ),
    "outside_generation": (
        "the chat template's {{% generation %}} marks leave out some of the assistant's words, such as its reasoning",
        "To train on whole turns, use the template without those marks.",
    ),
    "unknown_role": ("a message has the role `{detail}`, which is not trained on", "Rename it if it should be."),
    "unknown_key": ("a message has the key `{detail}`, which nothing reads", "Move it into `content` if it matters."),
    "odd_flag": ("a message's `{detail}` is neither 0 nor 1", "A mask has no weights, so such turns count in full."),
    "flags_ignored": ("a turn is flagged as not to be trained on, but is trained", "Set `loss_mask: true`."),
    "second_system": (
        "`{detail}` is left out, because the messages start with another system prompt",
        "Merge the two, or set `system_field: []`.",
    ),
    "python_messages": (
        "the text looks like a Python list of messages, and is trained as it is, brackets and all",
        "Write the lists as JSON, or set `content_type: text` if that is meant.",
    ),
    "json_messages": (
        "the text looks like a JSON list of messages, and is trained as it is, brackets and all",
        "Set `content_type` to `messages`, or to `text` if that is meant.",
    ),
    "guessed_messages": (
        "the text in `{detail}` was read as a conversation, unlike most of the source",
        "Set `content_type` to `text` or `messages`.",
    ),
    "zeros": (
        "there is a run of NUL bytes, as a broken copy leaves in place of the data",
        "Copy or download the file again, unless that is meant.",
    ),
    "repeated_header": (
        "the row repeats the header, and is dropped",
        "If files were joined, check that none ended in the middle of a row.",
    ),
    "short_row": (
        "the row has fewer cells than the header, and is kept",
        "Check that the file is not cut off, and that cells with line breaks are quoted.",
    ),
    "spelled_special": (
        "the text spells out a special token such as {detail}, which is tokenized as ordinary text",
        "If the texts are rendered already, set `parse_special_tokens: true`.",
    ),
}
_SHARES = {"spelled_special": (0.5, 1), "guessed_messages": (0, 0.5), "json_messages": (0.01, 1)}
"""Kinds that matter only when their share of the records is above the first and at most the second."""


def describe_finding(kind: str, count: int, records: int, place: str, detail: str) -> str | None:
    """Word the warning for `count` of a source's `records`, the first at `place`; None if too rare to matter."""
    kind, _, variant = kind.partition(":")
    least, most = _SHARES.get(kind, (0, 1))
    if not least < count / max(records, count) <= most:
        return None
    if kind == "absent_field":
        wording = f"No record has the field `{variant}`, which `{detail}` reads. Check its spelling."
        return wording if count >= records else None
    if kind == "unread_field":
        what, fix = f"`{variant}` holds text that is left out of the prompt", _prompt_template_fix(*json.loads(detail))
    elif kind in _LOSSES:
        what, fix = _LOSSES[kind].format(detail=detail), _LOSS_FIXES.get(kind, "Use a `chat_template` that renders it")
        dropped = "They are dropped as `not_rendered`; `unrendered: keep` keeps them."
        fix = f"{'They are kept without it.' if variant else dropped} {fix}."
    elif kind in _OTHERS:
        what, fix = _OTHERS[kind][0].format(detail=detail), _OTHERS[kind][1]
    else:  # stored by a later version
        what, fix = f"`{kind}` was noted", "Upgrade tokenblend to see what it means."
    return f"In {count:,} of {records:,} records {what} (first: {place}). {fix}"


def prompt_template(prompt_field: str, *unread: str) -> str:
    """Write a template that puts the usual other parts of a prompt around its field."""
    template = (
        f"{{{{ {prompt_field if prompt_field.replace('.', '_').isidentifier() else f'record[{prompt_field!r}]'} }}}}"
    )
    for field in reversed(unread):
        if field == "history":
            template = "{% for turn in history or [] %}{{ turn[0] }}\n{{ turn[1] }}\n\n{% endfor %}" + template
        elif field in ("input", "context"):
            template += f"{{% if {field} %}}\n\n{{{{ {field} }}}}{{% endif %}}"
        else:
            template = f"{{% if {field} %}}{{{{ {field} }}}}\n\n{{% endif %}}" + template
    return template


def _prompt_template_fix(prompt_field: str, *unread: str) -> str:
    template = prompt_template(prompt_field, *unread).replace("\n", r"\n")
    names = " and ".join(f"`{field}`" for field in unread)
    return f'To include {names}, replace `prompt_field` with:\n  prompt_template: "{template}"'
