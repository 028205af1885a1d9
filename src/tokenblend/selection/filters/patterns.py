"""Regular expressions in `where`. RE2 runs them, so no pattern takes more than linear time."""

import functools
from typing import Any

from tokenblend.errors import BlendFileError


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
