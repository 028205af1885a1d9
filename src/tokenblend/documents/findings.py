"""What each finding about records means for a run, and its wording. Chunks store only its kind, count, line and detail.

A finding has one of these effects:

    Stops      the data is doubtful. The message gives the key with which the user says what they mean
    Drops      the record is left out as `not_rendered`, and counts against `max_bad_fraction` as a bad one does
    Damages    the record is kept, and may be damaged. The run warns, and stops above `max_bad_fraction`
    Surprises  the result is right, and the run warns

A kind may have a variant after a colon, such as a field's name, and each variant is counted by itself.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tokenblend.documents.prompt_parts import SYSTEM_FIELDS, prompt_template, variable
from tokenblend.spec.source_options import SourceOptions
from tokenblend.store.records import SourceFinding
from tokenblend.wording import counted, short_bytes

UNTRAINED_TURN = "untrained_turn"
"""A turn is flagged as not to be trained on, and only the loss mask says so. It is counted, and has no wording."""
KEPT = "kept"
"""The variant of a kind that drops, when `unrendered: keep` has kept the record."""
_EVERY_RECORD = 1 - 1e-12
_LEAST_BAD_BYTES_SHARE = 0.01
_SLACK = 2
"""Broken lines may be longer than the average record without being holes."""


@dataclass(frozen=True)
class _Effect:
    what: str
    fix: str
    """Both may hold {detail} and {variant}."""
    above_share: float = 0
    """It has its effect only if more than this share of the records have it."""
    settled_by: tuple[str, ...] = ()
    """The keys which, if a source states one, keep it from stopping the run. `SourceRequest.key` must list them."""


class Stops(_Effect):
    pass


class Drops(_Effect):
    pass


class Damages(_Effect):
    pass


class Surprises(_Effect):
    pass


def _not_rendered(what: str, fix: str = "Use a `chat_template` that renders it.") -> Drops:
    return Drops(what, fix, settled_by=("unrendered",))


_SPECIAL_TOKENS_FIX = (
    "Set `parse_special_tokens: true` to give such tokens their ids, or `parse_special_tokens: false` to train on "
    "them as ordinary text."
)
_EFFECTS: dict[str, _Effect] = {
    "lost_text": _not_rendered("the chat template left out the text of a `{detail}` message"),
    "lost_call": _not_rendered("the chat template left out a tool call"),
    "lost_arguments": _not_rendered(
        "the chat template left out a tool call's arguments", "Use a `chat_template` that renders them."
    ),
    "lost_tools": _not_rendered(
        "the chat template left out the tool definitions", "Use a `chat_template` that takes tools."
    ),
    "lost_reasoning": _not_rendered(
        "the chat template removed the last turn's reasoning",
        "Use a `chat_template` that keeps it, or set `reasoning_content: strip`.",
    ),
    "lost_part": _not_rendered("a message has a part that is not text (`{detail}`)", "Only text can be tokenized."),
    "lost_key": _not_rendered(
        "the chat template left out a message's `{detail}`",
        "Move it into `content`, or use a `chat_template` that renders it.",
    ),
    "lost_role": _not_rendered(
        "a message has the unknown role `{detail}`, which is never trained on",
        "Rename it to system, user, assistant or tool, or use a `chat_template` that names it.",
    ),
    "lost_system": _not_rendered(
        "`{detail}` is left out, because the messages start with another system prompt",
        "Merge the two, or set `system_field: []` to use only the one in the messages.",
    ),
    "lost_flag": _not_rendered(
        "a turn's `{detail}` does not say whether to train on it, so it would be trained on",
        "Write it as `weight`, with 0 or 1.",
    ),
    "unread_field": Stops("`{variant}` is filled, and is left out of the prompt", "", settled_by=("compat",)),
    "unread_beside_turns": Stops(
        "`{variant}` is filled, and is left out of the prompt's messages",
        "Move it into a message, or set `system_field: {variant}`. To leave it out, replace `prompt_field` with:\n"
        '  prompt_template: "{{{{ {field} if {field} is string else {field} | tojson }}}}"\n  content_type: messages',
        settled_by=("compat",),
    ),
    "unread_response": Stops(
        "the conversation ends before its answer, which is in `{variant}`",
        "For preference pairs, name `prompt_field: {detail}`, `chosen_field: {variant}` and `rejected_field`. "
        "To train on that answer alone, replace `content_field` with:\n"
        "  prompt_field: {detail}\n  response_field: {variant}"
        "\nTo leave it out, replace it with:\n"
        '  content_template: "{{{{ {field} if {field} is string else {field} | tojson }}}}"\n  content_type: messages',
        settled_by=("compat",),
    ),
    "unread_prompt": Stops(
        "`{variant}` is filled, and the answers do not start with it",
        "Add `prompt_field: {variant}`.",
        0.5,
    ),
    "repeated_prompt": Stops(
        "both answers start with the prompt, which would then be there twice", "Remove `prompt_field`.", 0.9
    ),
    "misspelt_field": Stops(
        "a template reads `{variant}`, and the field's name is `{detail}`", "Correct the template.", _EVERY_RECORD
    ),
    "json_messages": Stops(
        "the text is a JSON list of messages, and would be trained on as it is, brackets and all",
        "Give texts and conversations a source each, and set `content_type: messages` on the latter. To train on the "
        "JSON, set `content_type: text`.",
        0.01,
        ("compat",),
    ),
    "rendered_chat": Stops(
        "the text is chat that is rendered already, with special tokens such as {detail}",
        _SPECIAL_TOKENS_FIX,
        0.02,
        ("parse_special_tokens",),
    ),
    "spelled_special": Stops(
        "the text starts or ends with a special token such as {detail}",
        _SPECIAL_TOKENS_FIX,
        0.25,
        ("parse_special_tokens",),
    ),
    "never_stops": Stops(
        "the chat template puts no stop token after the only answer, so the model would not learn to stop",
        "Set `chat_template` to a copy that ends in {{{{ {detail!r} if messages[-1].role == 'assistant' }}}}, or set "
        "`unrendered: keep` to train without a stop token.",
        0.5,
        ("unrendered",),
    ),
    "no_last_stop": Surprises(
        "the chat template puts no stop token after the last turn, so only earlier turns teach the model to stop",
        "To change that, use a `chat_template` that closes the last turn.",
    ),
    "answered_prompt": Surprises(
        "the conversation ends in an answer, which is left out of the prompt",
        "To train on such answers, use `content_field` in place of `prompt_field`.",
    ),
    "run_together": Surprises(
        "the answer follows the prompt with no space between them",
        'Set `prompt_format: chat` for a chat model, or `separator: "\\n"`.',
        0.5,
    ),
    "think_in_answer": Surprises(
        "<think> text is trained as part of the answer, though the chat template has its own place for reasoning",
        "`reasoning_content: auto` moves it there if it starts the answer.",
    ),
    "outside_generation": Surprises(
        "the chat template's {{% generation %}} marks leave out some of the assistant's words, such as its reasoning",
        "To train on whole turns, use the template without those marks.",
    ),
    "absent_field": Surprises(
        "there is no field `{variant}`, which `{detail}` tests", "Check its spelling.", _EVERY_RECORD
    ),
    "unknown_key": Surprises(
        "a message has the key `{detail}`, which is taken for metadata", "Move it into `content` if it is not."
    ),
    "unknown_flag": Surprises(
        "an assistant turn has the flag `{detail}`, which is taken for metadata",
        "If it says whether to train on the turn, write it as `weight`, with 0 or 1.",
    ),
    "weighted_turn": Surprises(
        "a turn's `{detail}` is positive and not 1", "A loss mask has no weights, so such turns count in full."
    ),
    "flags_ignored": Surprises(
        "a turn is flagged as not to be trained on, and `loss_mask: false` trains on it", "Remove that key to skip it."
    ),
    "zeros": Damages(
        "there is a run of NUL bytes, as a broken copy leaves in place of the data",
        "Copy or download the file again, unless that is meant.",
    ),
    "repeated_header": Surprises(
        "the row repeats the header, and is dropped",
        "If files were joined, check that none ended in the middle of a row.",
    ),
    "short_row": Damages(
        "the row, or the one before it, has fewer cells than the header, so a text may be cut",
        "Put quotes around cells that hold line breaks, or write the empty cells at the end of each row.",
    ),
    "undecided": Surprises(
        "`where` compares `{detail}`, which is missing or of another type, so the record is filtered out",
        "To say what that means, write as in `{detail} is none or ...` or `{detail} is not none and ...`.",
    ),
}


def can_stop(kind: str) -> bool:
    return isinstance(_EFFECTS.get(kind.partition(":")[0]), Stops | Drops | Damages) and not kind.endswith(f":{KEPT}")


def refusal(
    found: Sequence[SourceFinding], records: int, dropped: Mapping[str, int], options: SourceOptions
) -> str | None:
    """Say why the findings among a source's `records` stop the run, if they do."""
    records -= dropped.get("filtered", 0)
    stated = {key for key in options.model_fields_set if getattr(options, key) is not None}
    unread, stops, drops = [], [], []
    for finding in found:
        name, _, variant = finding.kind.partition(":")
        effect = _effect_of(finding.kind, finding.count, records)
        if effect is None or stated.intersection(effect.settled_by):
            continue
        if name == "unread_field":
            unread.append(finding)
        elif isinstance(effect, Stops):
            stops.append(_worded(finding, records))
        elif isinstance(effect, Damages) and finding.count > options.max_bad_fraction * records:
            stops.append(f"{_worded(finding, records)} To accept such records, raise `max_bad_fraction`.")
        elif isinstance(effect, Drops) and variant != KEPT:
            drops.append(finding)
    if unread:
        stops.append(_unread_fields(unread, records))
    lost = sum(finding.count for finding in drops) + dropped.get("bad", 0)
    if drops and lost > options.max_bad_fraction * records:
        stops += [
            f"{lost:,} of {records:,} records would be lost, which is over the tolerance of "
            f"{options.max_bad_fraction:g}.",
            *(_worded(finding, records) for finding in drops),
            "Or set `unrendered: drop` to leave them out, or `unrendered: keep` to train on what is rendered of them.",
        ]
    return "\n".join(stops) or None


def too_many_bad_records(
    bad: int, among: str, tolerance: float, first: list[tuple[str, str]], content_field: str | None
) -> str:
    """Word the problem. `first` has the place and the reason of the first few."""
    first_reason = first[0][1]
    lacks_field = first_reason.startswith("no field") and "set `" not in first_reason
    key = (
        "`content_field`" if first_reason.startswith(f"no field `{content_field}`") else "the key that names the field"
    )
    fix = f"Set {key}" if lacks_field else "Mend them"
    places = "".join(f"\n  {place}: {reason}" for place, reason in first)
    return (
        f"{counted(bad, 'bad record')} in {among} is over the tolerance of {tolerance:g}. "
        f"{fix}, or raise `max_bad_fraction` to skip them.{places}"
    )


def too_many_bad_bytes(bad_bytes: int, read_bytes: int, tolerance: float, holds_holes: bool = False) -> str | None:
    """Word the problem, if the lines that cannot be parsed are too large a part of what was read.

    A hole in a file is one bad line, however many records it has swallowed.
    """
    limit = max(_SLACK * tolerance, 0 if holds_holes else _LEAST_BAD_BYTES_SHARE)
    if bad_bytes <= limit * read_bytes:
        return None
    return (
        f"Bad records take up {short_bytes(bad_bytes)} of the {short_bytes(read_bytes)} read "
        f"({bad_bytes / read_bytes:.1%}), which is over the limit of {limit:.1%}: many records may be lost in them. "
        f"Copy or download the file again, or raise `max_bad_fraction` above {bad_bytes / read_bytes / _SLACK:.3g} "
        "to skip them."
    )


def describe_finding(kind: str, count: int, records: int, place: str, detail: str) -> str | None:
    """Word the warning for `count` of a source's `records`, the first at `place`, if that calls for one."""
    effect = _effect_of(kind, count, records)
    if effect is None or isinstance(effect, Stops):
        return None
    fate = ""
    if isinstance(effect, Drops):
        fate = "They are kept all the same. " if kind.endswith(f":{KEPT}") else "They are dropped as `not_rendered`. "
    return _sentences(kind, count, records, place, detail, fate)


def _effect_of(kind: str, count: int, records: int) -> _Effect | None:
    effect = _EFFECTS.get(kind.partition(":")[0])
    return effect if effect and count > effect.above_share * records else None


def _worded(finding: SourceFinding, records: int) -> str:
    first = finding.first
    return _sentences(finding.kind, finding.count, records, first.place(first.file), first.reason)


def _sentences(kind: str, count: int, records: int, place: str, detail: str, fate: str = "") -> str:
    name, _, rest = kind.partition(":")
    variant = rest.partition(":")[0]
    values = {"detail": detail, "variant": variant, "field": variable(detail)}
    what, fix = _EFFECTS[name].what.format(**values), _EFFECTS[name].fix.format(**values)
    return f"In {count:,} of {records:,} records {what} (first: {place}). {fate}{fix}".rstrip()


def _unread_fields(found: list[SourceFinding], records: int) -> str:
    """Give one template for all the fields. Their kinds are unread_field:NAME:SHAPE, and the detail is the prompt's."""
    shapes: dict[str, str] = {}
    for finding in found:
        _, name, shape = finding.kind.split(":")
        shapes[name] = "any" if name in shapes else shape
    names, them = " and ".join(f"`{name}`" for name in shapes), "them" if len(shapes) > 1 else "it"
    whole, bare = (json.dumps(prompt_template(found[0].first.reason, parts)) for parts in (shapes, {}))
    return "\n".join(
        [
            *(_worded(finding, records) for finding in found),
            *(["For a chat model, add:\n  prompt_format: chat"] if shapes.keys() <= set(SYSTEM_FIELDS) else []),
            f"To include {names}, replace `prompt_field` with:\n  prompt_template: {whole}",
            f"To leave {them} out, replace it with:\n  prompt_template: {bare}",
        ]
    )
