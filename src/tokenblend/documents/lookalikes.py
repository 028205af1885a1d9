"""Notices texts that are something else: conversations that are stored as text, or rendered already."""

import functools
import re
from collections.abc import Iterable

import msgspec

from tokenblend.documents.tokenizer.engines import TokenizerFiles
from tokenblend.store.options import Recipe
from tokenblend.store.tokenizers import BACKEND

CONVERSATION_FIELDS = ("messages", "conversations", "conversation")
_WRAPPER = rf"\s*\{{\s*(?=').{{0,20000}}?'(?:{'|'.join(CONVERSATION_FIELDS)})'\s*:"
_LIST = r"\s*\[\s*\{\s*(?='(?:role|from|content)')(?=.*?'(?:role|from)'\s*:)(?=.*?'(?:content|value)'\s*:)"
_MESSAGES = f"(?:{_WRAPPER})?{_LIST}"
JSON_MESSAGES = re.compile(_MESSAGES.replace("'", '"'), re.DOTALL)
PYTHON_MESSAGES = re.compile(_MESSAGES, re.DOTALL)
PYTHON_LIST = "python_messages"
_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
_EDGE_CHARS = 200


class _AddedToken(msgspec.Struct):
    content: str
    special: bool


class _Backend(msgspec.Struct):
    added_tokens: list[_AddedToken]


def lookalikes(texts: Iterable[tuple[int, str]], recipe: Recipe) -> list[tuple[str, int, str]]:
    """Give the kind, line and detail of the texts that are probably not meant to be trained on as they are."""
    found = []
    guesses = recipe.content_type == "auto" and not recipe.compat
    for line, text in [pair for pair in texts if pair[1][:1] in "<[{" or ">" in pair[1][-2:]]:
        if guesses and PYTHON_MESSAGES.match(text):
            found.append((PYTHON_LIST, line, ""))
        elif guesses and JSON_MESSAGES.match(text):
            found.append(("json_messages", line, ""))
        elif not recipe.parse_special_tokens:
            edges = text if len(text) <= 2 * _EDGE_CHARS else f"{text[:_EDGE_CHARS]} {text[-_EDGE_CHARS:]}"
            special = _special_tokens(TokenizerFiles.at(recipe.tokenizer_folder))
            if tokens := [tag for tag in _TAG.findall(edges) if tag in special]:
                # A text that merely mentions a token has it in mid-sentence.
                starts, ends = edges.lstrip().startswith(tokens[0]), edges.rstrip().endswith(tokens[-1])
                if starts or ends:
                    is_chat = len(tokens) > 2 or (starts and ends and len(tokens) == 2)
                    found.append(("rendered_chat" if is_chat else "spelled_special", line, tokens[0]))
    return found


@functools.lru_cache(maxsize=4)
def _special_tokens(files: TokenizerFiles) -> frozenset[str]:
    backend = files.folder.read_if_there(BACKEND)
    added = msgspec.json.decode(backend, type=_Backend).added_tokens if backend else []
    return frozenset(token.content for token in added if token.special)
