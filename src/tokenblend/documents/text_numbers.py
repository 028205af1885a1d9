"""Lets `where` use a text such as "3.5" or "False" as what it spells. Every cell of a CSV file is such a text."""

import math
import operator
import re
from collections.abc import Callable
from typing import Any

from tokenblend.documents.text_dates import DATE, ISO_START, moment_of, read_date
from tokenblend.errors import DataError

_LONGEST = 60
_NUMBER = re.compile(r"\s*[-+]?(?:(\d+)|(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*", re.IGNORECASE)
_ONLY_DIGITS_AND_SIGNS = re.compile(r"\W*\d[\d\W]*")
_WORDS = {"true": True, "false": False, "inf": math.inf, "-inf": -math.inf}
_MAYBE_FALSE = {"no", "n", "f", "none", "null", "nan", "na", "n/a", "\\n"}
Operation = Callable[[Any, Any], Any]


def read_text(value: Any) -> Any:
    """Give a text that spells a value as a `SpelledValue`, and anything else as it is."""
    if type(value) is not str or len(value) > _LONGEST:
        return value
    if match := _NUMBER.fullmatch(value):
        return SpelledValue(value, int(value) if match[1] else float(value))
    if (spelled := _WORDS.get(value.strip().lower())) is not None:
        return SpelledValue(value, spelled)
    return SpelledValue(value, None) if _ONLY_DIGITS_AND_SIGNS.fullmatch(value) or DATE.fullmatch(value) else value


def is_set(value: Any, field: str) -> bool:
    """Tell whether a flag is true."""
    if type(value) is not str:
        return bool(value)
    if len(value) <= _LONGEST and value.strip().lower() in _MAYBE_FALSE:
        raise DataError(
            f"cannot be filtered: `where` needs true or false, and a row has {value!r}. Compare it with a text, as in "
            f"`{field} != {value!r}`, or write `{field} | length > 0` to ask only whether there is one."
        )
    return bool(read_text(value.strip()))


def is_number(value: Any) -> bool:
    return isinstance(value, SpelledValue) and type(value.value) in (int, float)


def on_spelled_value(test: Any) -> Callable[..., bool]:
    """Make a test such as `is true` look at the value that a text spells."""
    return lambda value, *others: test(value.value if isinstance(value, SpelledValue) else value, *others)


def _equality(compare: Operation) -> Operation:
    """Two texts are equal only as texts, so "007" is not "7"."""
    return lambda self, other: (
        compare(self.number(), other) if isinstance(other, int | float) else compare(str(self), other)
    )


def _is_date(text: str) -> bool:
    """An impossible date such as 0000-00-00 is a text, and as such has its place among real ones."""
    return bool(DATE.fullmatch(text)) and not (ISO_START.match(text) and moment_of(text) is None)


def _order(compare: Operation) -> Operation:
    """Two texts that are both numbers are ordered as numbers. Likewise for dates."""

    def method(self: "SpelledValue", other: Any) -> Any:
        if isinstance(other := read_text(other), int | float):
            return compare(self.number(), other)
        if not isinstance(other, SpelledValue):
            return compare(str(self), other)
        if _is_date(self):
            return compare(read_date(self), str(other))
        if _is_date(other):
            return compare(str(self), read_date(other))
        numbers = is_number(self) + is_number(other)
        if numbers == 2 or (numbers and re.search("[,%]", f"{self}{other}")):
            return compare(self.number(), other.number())
        return compare(str(self), str(other))

    return method


def _arithmetic(operate: Operation) -> tuple[Operation, Operation]:
    """Give an operator's method, and its reflection. Without them, "1" + "2" would be 12."""

    def apply(*operands: Any) -> Any:
        if any(type(one) is str for one in operands):
            return operate(*map(str, operands)) if all(isinstance(one, str) for one in operands) else NotImplemented
        return operate(*(one.number() if isinstance(one, SpelledValue) else one for one in operands))

    return apply, lambda self, other: apply(other, self)


class SpelledValue(str):
    """A text that is a number beside a number, and a text otherwise."""

    value: float | None
    """None for a date, and for what may be a number in another spelling, such as 3,5 or 40%."""

    def __new__(cls, text: str, value: float | None) -> "SpelledValue":
        spelled = super().__new__(cls, text)
        spelled.value = value
        return spelled

    def number(self) -> float:
        if self.value is None:
            raise DataError(
                f"cannot be filtered: `where` needs a number, and a row has {str(self)!r}. Say how to read it, as in "
                "`score | replace(',', '.') | float >= 3` for 3,5 or `score | replace(',', '') | float >= 3` for "
                "1,000. Or compare it with a text."
            )
        return self.value

    def lower(self) -> str:
        """Stay a number, since Jinja's `max`, `min` and `sort` compare texts in lower case."""
        return SpelledValue(super().lower(), self.value)

    def __bool__(self) -> bool:
        return self.value != 0

    def __float__(self) -> float:
        return float(self.number())

    def __neg__(self) -> float:
        return -self.number()

    def __abs__(self) -> float:
        return abs(self.number())

    def __round__(self, digits: int | None = None) -> float:
        return round(self.number(), digits)

    __hash__ = str.__hash__
    __eq__, __ne__ = map(_equality, (operator.eq, operator.ne))
    __lt__, __le__, __gt__, __ge__ = map(_order, (operator.lt, operator.le, operator.gt, operator.ge))
    __add__, __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul)
    __mod__, __rmod__ = _arithmetic(operator.mod)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv)
