"""Finds what the rows of a blend's exports will cut from its conversations, before anything is merged."""

from tokenblend.formats.rows import Overlong
from tokenblend.steps.source import ResolvedSource


def overlong_in_rows(source: ResolvedSource, has_chat: bool) -> Overlong:
    """Plain text is always split. A conversation, or a prompt with its response, never is."""
    entry = source.source.entry
    if not has_chat and len(source.recipe.fields) == 1:
        return "split"
    return entry.overlong if "overlong" in entry.model_fields_set and entry.overlong != "split" else "unstated"
