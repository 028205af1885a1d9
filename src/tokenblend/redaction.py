"""Hides what a URL may carry in secret: its user and password, its query and its fragment.

`urllib.parse` will not do. It refuses some URLs that users write, and knows neither globs nor fsspec's chains, such as
zip://a.jsonl::https://host/a.zip.
"""

import re

_HIDDEN = "?***"
_STARTS_AS_URL = re.compile(r"([\w+.-]+::)*[\w+.-]+://")
_USER = re.compile(
    r"""
    (?<=://) [^/?\#\s:\[]* : (?! \d+ ([/?\#] | \W*\s | \W*$) )  # a name, and then no port
    ( (?! :// | \?[\w.%-]+= ) . )*? @ ([^/?\#\s]* @)?           # so a password, which may hold any character
    | (?<=://) [^/?\#\s]* : [^/?\#\s]* @
    | ((?<=http://) | (?<=https://)) [^/?\#\s]* @               # on the web, a name alone is a token
    """,
    re.VERBOSE | re.IGNORECASE,
)
# Each of these two ends where a query or a fragment begins. On storage, `#` is a part of a name, and `?` is mostly a
# wildcard. In a message, a path may hold spaces only if a parameter shows that it goes on.
_BEFORE_QUERY = re.compile(r"https?://[^?#]*(?=[?#].)|://((?!://).)*?(?=\?[\w.%-]+=)", re.IGNORECASE | re.DOTALL)
_BEFORE_QUERY_IN_MESSAGE = re.compile(
    r"https?://([^?#\s]*(?=[?#]\S)|((?!://)[^?#\n])*(?=#[\w.%-]+=))|://((?!://).)*?(?=\?[\w.%-]+=)", re.IGNORECASE
)
_UP_TO_LAST_PARAMETER = re.compile(r"(((?!\s\S*://).)*&[^\s=]+=)?")
_END_OF_CLAUSE = re.compile(r"""[.,:;'"`)\]>]*$|[.,:;'"`)\]>]+(?=\s)""", re.MULTILINE)


def redact(text: str) -> str:
    """Hide the secrets of a URL, or of the URLs in a message.

    Redact a URL before you put it into a message. There, nothing says for sure where it ends.
    """
    if "://" not in text:
        return text
    if not _STARTS_AS_URL.match(text) or "***" in text:
        return redact_message(text)
    url = _USER.sub("***@", text)
    before_query = _BEFORE_QUERY.search(url)
    return url[: before_query.end()] + _HIDDEN if before_query else url


def redact_message(text: str) -> str:
    """A query may hold spaces and quotes, so it is taken to reach the end of the clause of its last parameter."""
    rest, parts = _USER.sub("***@", text), []
    while before_query := _BEFORE_QUERY_IN_MESSAGE.search(rest):
        parts += [rest[: before_query.end()], _HIDDEN]
        rest = rest[before_query.end() :]
        rest = rest[len(_HIDDEN) if rest.startswith(_HIDDEN) else _length_of_query(rest) :]
    return "".join(parts) + rest


def _length_of_query(text: str) -> int:
    parameters = _UP_TO_LAST_PARAMETER.match(text)
    end = _END_OF_CLAUSE.search(text, max(1, parameters.end() if parameters else 0))
    return end.start() if end else len(text)
