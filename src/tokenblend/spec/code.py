"""The keys of a blend that make code run, and who may set them."""

import os
import re
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import AfterValidator

from tokenblend.spec.filters import Section, members_of
from tokenblend.spec.models import API_KEY_VARIABLE

FUNCTION_KEYS = ("map", "function")
_REFERENCE = re.compile(r"(.+\.py|[\w{}]+(\.[\w{}]+)*):[\w{}]+")


def _check_reference(reference: str) -> str:
    if not _REFERENCE.fullmatch(reference):
        raise ValueError("expected ./file.py:function or package.module:function")
    return reference


FunctionName = Annotated[str, AfterValidator(_check_reference)]


def keys_that_run_code(section: Section) -> Iterator[str]:
    """Name them, in data that may be unchecked. A server's `url` needs the same trust if it would be sent a key."""
    yield from (key for key in (*FUNCTION_KEYS, "trust_remote_code", "cluster") if _is_set(section.get(key)))
    if section.get("url") and os.environ.get(API_KEY_VARIABLE):
        yield "url"
    scores = section["scores"].values() if isinstance(section.get("scores"), dict) else ()
    for inner in (*members_of(section), *members_of(section, "decontaminate"), *scores, section.get("teacher")):
        yield from keys_that_run_code(inner) if isinstance(inner, dict) else ()


def _is_set(value: Any) -> bool:
    return bool(value) and str(value).lower() != "false"
