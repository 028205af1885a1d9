"""Lets `where` compare dates as dates, however they are spelled. A spelling with two meanings stops the run."""

import contextlib
import functools
import operator
import re
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from dateutil import parser

from tokenblend.errors import DataError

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
