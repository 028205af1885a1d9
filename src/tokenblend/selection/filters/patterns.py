"""Regular expressions in `where`. RE2 runs them, so no pattern takes more than linear time."""

import functools
import re
from typing import Any

from tokenblend.errors import BlendFileError

PATTERN_TESTS = ("search", "match", "fullmatch")
"""Named as in Python's `re`."""
_LITERAL = re.compile(rf"""\b(?:{"|".join(PATTERN_TESTS)})\s*\(?\s*(['"])(?:\\.|(?!\1)[^\\])*\1""", re.DOTALL)


def with_raw_patterns(expression: str) -> str:
    r"""Leave a pattern's escapes to RE2. Jinja would read `\b` as a backspace, and the filter would match nothing."""

    def escaped(escape: re.Match[str]) -> str:
        return escape[0] if escape[1] in "\\'\"u" else f"\\{escape[0]}"

    return _LITERAL.sub(lambda literal: re.sub(r"\\(.)", escaped, literal[0]), expression)


@functools.lru_cache(maxsize=64)
def compile_pattern(pattern: str) -> Any:
    import re2

    options = re2.Options()
    options.log_errors, options.never_capture = False, True
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        reason = error.args[0].decode(errors="replace")
        raise BlendFileError(
            f"`where` has a regular expression that is not valid ({reason}). The syntax is RE2's, which has no "
            "lookaround and no backreferences: join several tests with `and` and `not`, or use `map`."
        ) from None


def has_pattern(test: str, value: Any, pattern: str) -> bool:
    """A number counts as its digits, as it does in a CSV file."""
    if not isinstance(value, str | int | float):
        raise TypeError(f"`{test}` needs a text, and has {type(value).__name__}; put `| tojson` before it")
    return getattr(compile_pattern(pattern), test)(str(value).encode(errors="replace")) is not None
