"""What the tests of conversations share."""

import importlib.util
from pathlib import Path

from support import jsonl
from tokenblend.documents.kinds import renderer_for
from tokenblend.store.chunks import Tally
from tokenblend.store.options import ChatRecipe, Recipe

TRL_TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
VARIABLES = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}}
TOOLS = [{"type": "function", "function": {"name": "forecast", "description": "Weather", "parameters": PARAMETERS}}]


def user(content, **keys):
    return {"role": "user", "content": content, **keys}


def assistant(content, **keys):
    return {"role": "assistant", "content": content, **keys}


def call(city, number=1):
    return {
        "id": f"call0000{number}",
        "type": "function",
        "function": {"name": "forecast", "arguments": {"city": city}},
    }


def result(content, number=1):
    return {"role": "tool", "tool_call_id": f"call0000{number}", "name": "forecast", "content": content}


def render(template, *records, reasoning="auto", unrendered="drop"):
    """The rendered texts and the tally of some conversations, with no tokenizer."""
    recipe = Recipe(
        **dict.fromkeys(("tokenizer_key", "dtype", "separator", "overlong", "tokenizer_folder", "engine"), ""),
        **dict.fromkeys(("eod_id", "max_document_tokens", "compat", "shard_format")),
        **dict.fromkeys(("parse_special_tokens", "flatten_newlines", "keep_empty"), False),
        **dict.fromkeys(("prefix_ids", "suffix_ids"), ()),
        highest_id=0,
        kind="text",
        fields=("messages",),
        prompt_format="plain",
        loss_mask=True,
        chat=ChatRecipe({"default": template}, VARIABLES, reasoning, "tools", unrendered=unrendered),
    )
    tally = Tally()
    rows = [record if isinstance(record, dict) else {"messages": record} for record in records]
    return renderer_for(recipe, tally).render_all(jsonl(rows)), tally


def shown(rendered):
    """The text, with «» around what is trained on."""
    text = rendered.text
    for start, end in reversed(rendered.trained):
        text = f"{text[:start]}«{text[start:end]}»{text[end:]}"
    return text


def spans_of(rendered):
    return [rendered.text[start:end] for start, end in rendered.trained]
