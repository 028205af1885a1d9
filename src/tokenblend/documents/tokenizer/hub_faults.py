"""Takes a fault of the Hub from the child that loads a tokenizer to its parent, which waits aloud and tries again.

Left alone, `transformers` waits unseen, and takes a file that it could not fetch, such as a chat template, for absent.
"""

import json
import os
from pathlib import Path
from typing import Any

from tokenblend.errors import DataError, TransientError
from tokenblend.sources.hub_client import plan_limit, session

_FAULT = "hub-fault"


class _Busy(TransientError):
    headers: dict[str, str]
    """They say how long to wait."""


def exit_on_fault(scratch: str) -> None:
    def check(response: Any) -> None:
        if response.status_code in (402, 408, 429) or response.is_server_error:
            headers = {name: response.headers.get(name, "") for name in ("Retry-After", "RateLimit")}
            Path(scratch, _FAULT).write_text(json.dumps([response.status_code, headers]))
            os._exit(1)  # `transformers` would catch an exception

    session().event_hooks["response"].append(check)


def raise_fault(scratch: str, name: str) -> None:
    """Raise the fault that ended the child, if one did."""
    note = Path(scratch, _FAULT)
    if not note.exists():
        return
    status, headers = json.loads(note.read_text())
    if status == 402:
        raise DataError(plan_limit(f"the tokenizer {name}"))
    why = "is limiting our requests (HF_TOKEN raises the limit)" if status == 429 else f"answers {status}"
    error = _Busy(f"The Hub {why} for the tokenizer {name}. Try again later.")
    error.headers = headers
    raise error
