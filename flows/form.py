"""Words messages for a run that was started from Prefect's form, which has fields where the command has flags."""

import re
from dataclasses import replace

from tokenblend.results import BlendResult

_FIELDS = "only|force|target-tokens|target-documents|output-dir|workers|variants|weights|around|sweep-seed"
_FLAG = re.compile(rf"`[^`\n]*`|(?<![^\s(])--({_FIELDS}|store)(?: N\b| FILE\b)?(?![\w=-])")
"""A flag in backticks is part of a command to paste, and stays."""


def with_fields(message: str) -> str:
    def field(found: re.Match[str]) -> str:
        if found[1] == "store":
            return "`store` (in the blend file)"
        return f"`{found[1].replace('-', '_')}`" if found[1] else found[0]

    return _FLAG.sub(field, message)


def result_with_fields(result: BlendResult) -> BlendResult:
    return replace(
        result,
        error=result.error and with_fields(result.error),
        warnings=[with_fields(warning) for warning in result.warnings],
        sources=[replace(source, error=source.error and with_fields(source.error)) for source in result.sources],
    )
