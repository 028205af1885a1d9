"""Gives the published tokenizer the chat templates that rendered the data."""

import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from tokenblend.export.merge import MergedSource
from tokenblend.spec.tree import slug
from tokenblend.store.manifest import SourceRecord
from tokenblend.store.options import ChatRecipe
from tokenblend.wording import some_of

_DEFAULT_FILE, _NAMED_FOLDER, _CONFIG = "chat_template.jinja", "additional_chat_templates/", "tokenizer_config.json"


@dataclass(frozen=True)
class ChatTemplates:
    by_name: dict[str, str]
    """As `transformers` names them: "default", "tool_use" and any others. Empty if no source has conversations."""
    warnings: list[str]


def templates_in_use(sources: list[SourceRecord], merged: Mapping[str, MergedSource]) -> ChatTemplates:
    """Collect the sources' templates. The one with the most weight is the default; others take a source's name."""
    users: dict[tuple[tuple[str, str], ...], list[SourceRecord]] = defaultdict(list)
    for source in sorted(sources, key=lambda one: one.name):
        if (tokenized := merged[source.name].tokenized).record.has_chat:
            users[_with_arguments(tokenized.resolved.recipe.chat)].append(source)
    if not users:
        return ChatTemplates({}, [])
    main, *others = sorted(users, key=lambda templates: -sum(source.weight for source in users[templates]))
    by_name, warnings = dict(main), []
    for templates in others:
        name = slug(users[templates][0].name)
        while name in {*by_name, "default", "tool_use"}:
            name += "_"
        by_name |= {name if kind == "default" else f"{name}.{kind}": text for kind, text in templates}
        warnings.append(
            f"The chat template or its arguments differ between {some_of(one.name for one in users[main])} and "
            f"{some_of(one.name for one in users[templates])}. The published tokenizer renders as the former unless "
            f'it is given chat_template="{name}". To avoid that, give all sources the same.'
        )
    return ChatTemplates(by_name, warnings)


def _with_arguments(chat: ChatRecipe) -> tuple[tuple[str, str], ...]:
    """Give a source's templates by name, each starting with lines that make `chat_template_kwargs` its defaults."""
    defaults = ""
    for key, value in chat.kwargs.items():
        if key.isidentifier():  # a template can name no other
            # `transformers` always passes the special tokens, so a default would never apply to one.
            condition = "true" if key in chat.variables else f"{key} is not defined"
            defaults += f"{{% if {condition} %}}{{% set {key} = {value!r} %}}{{% endif %}}\n"
    return tuple((name, defaults + text) for name, text in sorted(chat.templates.items()))


def with_templates(files: dict[str, bytes], templates: dict[str, str]) -> dict[str, bytes]:
    """Replace every chat template among a saved tokenizer's files."""
    kept = {name: data for name, data in files.items() if name != _DEFAULT_FILE and not name.startswith(_NAMED_FOLDER)}
    if (config := json.loads(files[_CONFIG])).pop("chat_template", None):
        kept[_CONFIG] = json.dumps(config, indent=2).encode()
    return kept | {
        _DEFAULT_FILE if name == "default" else f"{_NAMED_FOLDER}{name}.jinja": text.encode()
        for name, text in templates.items()
    }
