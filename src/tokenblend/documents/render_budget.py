"""How much work one rendering of a template may do.

Work is counted in steps and characters, so the same template and record pass or fail on every machine.
"""

import re
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

_STEPS = 1_000_000
_CHARS = 16 << 20
CHARS_PER_STEP = 256
_STEPS_PER_CHECK = 512
_SECONDS_PER_MILLION_STEPS = 10
"""Ten times what they take. It catches steps that are slow, such as searching one long text again and again."""
_MOST_BITS = 1 << 14
_NUMBER = re.compile(r"\d{1,30}")
_FORMAT_FIELD = re.compile(r"%[^a-zA-Z%(]*(?:\([^)]*\)[^a-zA-Z%]*)?|\{[^{}]*")


class RunawayError(Exception):
    """A template asked for more than its budget; the message says of what."""


def size_chars(value: Any) -> int:
    """Measure a value as it would print. A template has paid for all that it built, so this is bounded too."""
    return len(value) if isinstance(value, str) else len(repr(value))


class Budget(threading.local):
    """What the rendering in this thread has left."""

    def __init__(self) -> None:
        self.start({})

    def start(self, inputs: dict[str, Any]) -> None:
        self.credit = _STEPS_PER_CHECK
        """Steps until the next `settle`. Hot paths subtract from it themselves."""
        self._state: tuple[dict[str, Any], int, float, tuple[int, int] | None] = (inputs, 0, 0.0, None)

    def spend(self, steps: int) -> None:
        self.credit -= steps
        if self.credit < 0:
            self.settle()

    def settle(self) -> None:
        inputs, spent, started, limits = self._state
        spent, self.credit = spent + _STEPS_PER_CHECK - self.credit, _STEPS_PER_CHECK
        now = time.thread_time()
        self._state = (inputs, spent, started or now, limits)
        if spent > _STEPS and spent > self._limits()[0]:
            raise RunawayError(f"takes over {self._limits()[0]:,} steps")
        seconds = now - (started or now)
        if seconds > _SECONDS_PER_MILLION_STEPS * max(1, spent / 1e6):
            raise RunawayError(f"is still running after {seconds:.0f} seconds")

    def make(self, chars: int) -> None:
        """Pay for a value of this size, if possible before it exists."""
        if chars > _CHARS and chars > self._limits()[1]:
            raise RunawayError(f"makes a value of over {self._limits()[1]:,} characters")
        self.spend(chars // CHARS_PER_STEP)

    def _limits(self) -> tuple[int, int]:
        """Steps and characters. They grow with the input, which is measured only when that matters."""
        inputs, spent, started, limits = self._state
        if limits is None:
            chars = sum(size_chars(value) for value in inputs.values() if not callable(value))
            # Real templates look through all messages for each message.
            items = max((len(value) for value in inputs.values() if isinstance(value, list)), default=0)
            limits = _STEPS + 2 * chars + 8 * min(items, 5000) ** 2, _CHARS + 8 * chars
            self._state = (inputs, spent, started, limits)
        return limits


BUDGET = Budget()


def pay_for_operator(operator: str, left: Any, right: Any) -> None:
    if isinstance(left, int) and isinstance(right, int):
        bits = left.bit_length() * right if operator == "**" and abs(left) > 1 else left.bit_length()
        if bits + right.bit_length() > _MOST_BITS:
            raise RunawayError(f"makes a number of over {_MOST_BITS:,} bits")
    elif operator == "*" and (isinstance(left, int) or isinstance(right, int)):
        times, repeated = (left, right) if isinstance(left, int) else (right, left)
        if isinstance(repeated, Sequence):
            BUDGET.make(max(times, 0) * size_chars(repeated))
    elif operator == "%" and isinstance(left, str | bytes):
        BUDGET.make(_formatted(left, right if isinstance(right, tuple) else (right,)))
    elif operator == "+":
        BUDGET.make(size_chars(left) + size_chars(right))
        BUDGET.spend(len(left) if isinstance(left, list | tuple) else 0)


def _widest(arguments: Sequence[Any]) -> int:
    return max((abs(one) if isinstance(one, int) else size_chars(one) for one in arguments), default=0)


def _padded(subject: Any, arguments: Sequence[Any]) -> int:
    return size_chars(subject) + _widest(arguments)


def _filled(subject: Any, arguments: Sequence[Any]) -> int:
    return _widest(arguments[:1]) * max(8, _widest(arguments[1:]))


def _indented(subject: Any, arguments: Sequence[Any]) -> int:
    text = str(subject)
    return len(text) + (len(text.splitlines()) + text.count("\t") + 1) * _widest(arguments)


def _replaced(subject: Any, arguments: Sequence[Any]) -> int:
    text = str(subject)
    if len(arguments) < 2 or not isinstance(arguments[0], str):
        return _multiplied(subject, arguments)
    return len(text) + text.count(arguments[0]) * size_chars(arguments[1])


def _formatted(subject: Any, arguments: Sequence[Any]) -> int:
    text = str(subject)
    fields = _FORMAT_FIELD.findall(text)
    widths = sum(int(number) for field in fields for number in _NUMBER.findall(field))
    if "*" in text or any(field.endswith((":", "<", ">", "^", ".")) for field in fields):  # a width is an argument
        widths += len(fields) * max(map(int, _NUMBER.findall(repr(arguments))), default=0)
    return len(text) + widths + len(fields) * max(map(size_chars, arguments), default=0)


def _multiplied(subject: Any, arguments: Sequence[Any]) -> int:
    return size_chars(subject) * (1 + _widest(arguments))


def _keyed(subject: Any, arguments: Sequence[Any]) -> int:
    return len(arguments[0]) * max(map(size_chars, arguments[1:]), default=1)


GROWTH: dict[str, Callable[[Any, Sequence[Any]], int]] = {
    **dict.fromkeys(("center", "ljust", "rjust", "zfill", "to_bytes"), _padded),
    **dict.fromkeys(("batch", "slice"), _filled),
    **dict.fromkeys(("indent", "expandtabs"), _indented),
    **dict.fromkeys(("format", "format_map"), _formatted),
    **dict.fromkeys(("translate", "urlize"), _multiplied),
    "wordwrap": lambda subject, arguments: _multiplied(subject, [one for one in arguments if isinstance(one, str)]),
    "round": lambda subject, arguments: _widest(arguments) * 1024,
    "join": lambda items, arguments: len(items) * _widest(arguments),
    "sum": lambda items, arguments: len(items) * sum(len(one) for one in items if isinstance(one, list | tuple)),
    "replace": _replaced,
    "fromkeys": _keyed,
}
"""For the filters and methods whose result can be far larger than their input: the most characters that it has."""
