"""Lets `where` use a text as the number, flag, date or list that it spells. Every cell of a CSV file is such a text."""

import ast
import contextlib
import functools
import math
import operator
import re
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

import msgspec
from dateutil import parser

from tokenblend.errors import DataError

_LONGEST = 60
_NUMBER = re.compile(r"\s*[-+]?(?:(\d+)|(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*", re.IGNORECASE)
_ONLY_DIGITS_AND_SIGNS = re.compile(r"\W*\d[\d\W]*")
_WORDS = {"true": True, "false": False, "inf": math.inf, "-inf": -math.inf}
_MAYBE_FALSE = {"no", "n", "f", "none", "null", "nan", "na", "n/a", "\\n"}
Operation = Callable[[Any, Any], Any]
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
DATE = re.compile(
    r"\s*(?:\d{4}([-/.])\d\d?\1\d\d?|\d\d?([-/])\d\d?\2(?:\d\d){1,2}|\d\d?\.\d\d?\.\d{4}|\d\d\.\d\d\.\d\d"
    rf"|(?:[a-z]+, )?(?:\d\d?\.?[- ]{_MONTH}[- ]|{_MONTH} \d\d?,? )(?:\d\d){{1,2}})(?:[T ,]+\d\d?:.*)?\s*",
    re.IGNORECASE,
)
ISO_START = re.compile(r"\d{4}-\d\d")
_YEAR_FIRST = re.compile(r"\s*\d{4}")
_MAY_BE_A_DATE = re.compile(r"\s*\d+\s*|\D*\d+\D+\d.{0,40}")
_DAY_AND_MONTH = re.compile(r"\s*\d\d?([-/.])\d\d?\1(\d\d)(\d\d)?(?:(\s+)\d\d?:\d\d(:\d\d)?)?")
_LONGEST_CACHED_LIST = 256
_LONGEST_LIST = 1 << 20
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_NUMPY_ITEM = re.compile(rf"{_QUOTED}|[-+]?\d[-+\d.e]*+")
_NUMPY_LIST = re.compile(rf"\[\s*+(?:(?:{_NUMPY_ITEM.pattern})\s*+)*+\]")
_WORD = r"[\w.+-]++"
_JOINED_WORDS = re.compile(rf"[\[{{]{_WORD}(?:, ?{_WORD})*+[\]}}]|{_WORD}(?:(?:,|; ?| ?\| ?){_WORD})++")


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
        if any(type(operand) is str for operand in operands):
            are_texts = all(isinstance(operand, str) for operand in operands)
            return operate(*map(str, operands)) if are_texts else NotImplemented
        return operate(*(operand.number() if isinstance(operand, SpelledValue) else operand for operand in operands))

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


def moment_of(text: str) -> datetime | None:
    """Give the one moment that a text can mean. A day, a month or a year stands for its start."""
    if text[4:5] == "-" or len(text) == 8:
        try:
            return datetime.fromisoformat(f"{text}-01" if len(text) == 7 else text)
        except ValueError:
            if ISO_START.fullmatch(text):  # a week, as in the name of a crawl
                return None
    return _parsed(text) if len(text) < 64 else None


@functools.lru_cache(maxsize=1 << 14)
def _parsed(text: str) -> datetime | None:
    parse = functools.partial(parser.parse, text, default=datetime.min, tzinfos=lambda _, offset: offset)
    try:
        moment = parse()
        has_one_meaning = _YEAR_FIRST.match(text) or parse(dayfirst=True) == moment
    except (ValueError, OverflowError):
        return None
    return moment if has_one_meaning and f"{moment.year:04}" in re.findall(r"\d+", text) else None


def _refusal(text: str) -> DataError:
    formats = ["%d %B %Y"]
    if parts := _DAY_AND_MONTH.match(text):
        mark, _, century, space, seconds = parts.groups()
        rest = ("%Y" if century else "%y") + (" %H:%M" if space else "") + (":%S" if seconds else "")
        formats = [mark.join([*order, rest]) for order in (("%d", "%m"), ("%m", "%d"))]
    ways = " or ".join(f"`date | strptime('{format}')`" for format in formats)
    if text.strip().isdigit():
        ways = "`date | strptime('%Y%m%d%H%M')`. If it counts days or seconds, compare it with a number"
    return DataError(
        f"cannot be filtered: `where` needs a date, and a row has {str(text)!r}, which has no one meaning. Say how to "
        f"read it, as in {ways}."
    )


def _comparison(compare: Callable[[Any, Any], Any]) -> Callable[["Date", Any], Any]:
    is_order = compare not in (operator.eq, operator.ne)

    def method(self: "Date", other: Any) -> Any:
        if is_order and type(other) in (int, float):
            raise self.beside_number()
        if not isinstance(other, str | Date):
            return NotImplemented
        mine, theirs = self.moment, other.moment if isinstance(other, Date) else moment_of(other)
        if theirs is None:
            other = str(other)
            if ISO_START.match(other):
                return compare(str(self), other)
            if _MAY_BE_A_DATE.fullmatch(other):
                raise _refusal(other)
            if is_order:
                raise TypeError(f"{other[:40]!r} is no date")
            return compare is operator.ne
        if (mine.tzinfo is None) != (theirs.tzinfo is None):  # the one without a zone is in that of the other
            mine, theirs = mine.replace(tzinfo=None), theirs.replace(tzinfo=None)
        return compare(mine, theirs)

    return method


class Date:
    """A moment that reads the texts that it is compared with."""

    def __init__(self, moment: datetime) -> None:
        self.moment = moment

    def __str__(self) -> str:
        return self.moment.isoformat()

    def __repr__(self) -> str:
        return repr(str(self))

    def beside_number(self) -> TypeError:
        seconds = self.moment.replace(tzinfo=self.moment.tzinfo or UTC).timestamp()
        return TypeError(
            f"it compares a number with a date; if that counts seconds since 1970, write {seconds:.0f} for the date"
        )

    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = map(
        _comparison, (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
    )


def read_date(value: Any, *formats: str) -> Date:
    """Read a date in one of `formats`, or else by itself. In `where`, this is the filter `strptime`."""
    text = str(value).strip()
    for format in formats:
        with contextlib.suppress(ValueError):
            return Date(datetime.strptime(text, format))
    moment = moment_of(text) if not formats or _YEAR_FIRST.match(text) else None
    if moment is None:
        raise _refusal(text) if _MAY_BE_A_DATE.fullmatch(text) else TypeError(f"{text[:40]!r} is no date")
    return Date(moment)


def read_collection(text: str) -> Any:
    """Give the list or object that a text spells, as JSON, Python or NumPy write them. Any other text stays."""
    if not text.startswith(("[", "{", "('", '("')) or len(text) > _LONGEST_LIST:
        return text
    return _cached_list(text) if len(text) <= _LONGEST_CACHED_LIST else _parsed_list(text)


def _parsed_list(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError):
        pass
    try:
        if _NUMPY_LIST.fullmatch(text):  # it has no commas, so Python would join its texts into one
            return [ast.literal_eval(item) for item in _NUMPY_ITEM.findall(text)]
        value = ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return text
    return list(value) if isinstance(value, list | tuple | set) else value if isinstance(value, dict) else text


_cached_list = functools.lru_cache(maxsize=4096)(_parsed_list)


def holds(text: str, item: Any, field: str) -> bool:
    """Tell whether `item in text`, for a text that may be a list."""
    items = read_collection(text)
    if isinstance(items, list) and not any(isinstance(other, list | dict) for other in items):
        return item in items or str(item) in map(str, items)
    if (item := str(item)) not in text:
        return False
    if _JOINED_WORDS.fullmatch(text) and item not in re.findall(_WORD, text):
        mark = next((mark for mark in (", ", ",", "; ", ";", " | ", "|") if mark in text), ",")
        bare = field + (".strip('[]{}')" if text[0] in "[{" else "")
        raise DataError(
            f"cannot be filtered: a row has {text[:80]!r}, which holds {item!r} as a text but not as a list. Write "
            f"`{item!r} in {bare}.split({mark!r})` for a list, or `{item!r} in {field} | string` for a text."
        )
    return True
