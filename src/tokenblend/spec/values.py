"""The value types of the blend file."""

import re
from decimal import Decimal
from enum import StrEnum
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    PlainSerializer,
    WithJsonSchema,
)

_COUNT = re.compile(r"(\d{1,30}(?:\.\d{0,30})?(?:e\+?\d{1,2})?)\s*([kmbgt]?)(?:\s*tokens)?", re.IGNORECASE)
_GROUPED = re.compile(r"[1-9]\d{0,2}([, \u00a0\u202f']\d{3})+")
_SCALES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
_MAX_COUNT = 10**18
_MOST_DIGITS = 100


class Unit(StrEnum):
    """What a budget counts. Its weights, caps and epochs are then about the same."""

    TOKENS = "tokens"
    DOCUMENTS = "documents"

    @property
    def key(self) -> str:
        """The budget's key in the blend file."""
        return f"target_{self}"

    def of(self, tokens: int, documents: int) -> int:
        return tokens if self is Unit.TOKENS else documents


def parse_count(value: object) -> int:
    text = str(value).strip().replace("_", "")
    if _GROUPED.fullmatch(text):
        text = re.sub(r"\D", "", text)
    match = _COUNT.fullmatch(text)
    count = Decimal(match[1]) * _SCALES[match[2].lower()] if match else Decimal(0)
    if count > _MAX_COUNT:
        raise ValueError("expected a positive whole number of at most 1e18")
    # "1.000" is a thousand in half of the world.
    if count != int(count) or count <= 0 or re.fullmatch(r"\d{1,3}\.\d{3}", text):
        raise ValueError("expected a positive whole number, such as 500M, 1.5B, 1e9 or 1_000_000")
    return int(count)


def _check_weight(weight: Decimal) -> Decimal:
    if weight != 0 and not Decimal("1e-18") <= weight <= Decimal("1e18"):
        raise ValueError("expected a positive number between 1e-18 and 1e18, or 0 to leave the source out")
    if len(weight.as_tuple().digits) > _MOST_DIGITS:
        raise ValueError(f"expected at most {_MOST_DIGITS} digits")
    return weight or Decimal(0)  # 0e999999999 too


def _plain_number(number: Decimal) -> int | float | str:
    if number == int(number):
        return int(number)
    return float(number) if Decimal(repr(float(number))) == number else str(number)


def text_as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _refuse_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _check_split(split: str) -> str:
    if not re.fullmatch(r"\d+(\.\d+)?(\s*,\s*\d+(\.\d+)?){0,2}", split) or not float(split.split(",")[0]):
        raise ValueError('expected Megatron\'s train, validation and test shares, such as "99,1,0"')
    return split.replace(" ", "")


def _check_cron(schedule: str) -> str:
    if not re.fullmatch(r"@(hourly|daily|weekly|monthly|yearly)|([\w*/,#?-]+\s+){4,5}[\w*/,#?-]+", schedule):
        raise ValueError('expected a cron line, such as "0 3 * * 1"')
    return schedule


def _check_encoding(name: str) -> str:
    try:
        b"    ".decode(name, "replace")
    except LookupError:
        raise ValueError("expected a text encoding, such as utf-8, cp1252 or utf-16") from None
    return name


def _typed_scalars(value: Any) -> Any:
    """Values that go to a template or another library have no model to say what type a YAML scalar is."""
    if isinstance(value, dict):
        return {key: _typed_scalars(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_typed_scalars(item) for item in value]
    if isinstance(value, BareScalar):
        if value.lower() in ("true", "false"):
            return value.lower() == "true"
        if re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?", value):
            return float(value) if "." in value else int(value)
        return str(value)
    return value


class BareScalar(str):
    """A YAML scalar written without quotes."""


Text = Annotated[str, Field(min_length=1)]
Texts = Annotated[
    list[Annotated[Text, Field(max_length=8192)]],
    Field(min_length=1),
    BeforeValidator(text_as_list, json_schema_input_type=str | list[str]),
]
Count = Annotated[int, BeforeValidator(parse_count, json_schema_input_type=int | str)]
Weight = Annotated[
    Decimal,
    BeforeValidator(lambda value: value.removesuffix("%") if isinstance(value, str) else _refuse_boolean(value)),
    AfterValidator(_check_weight),
    PlainSerializer(_plain_number),
    WithJsonSchema({"type": "number", "minimum": 0}),
]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_refuse_boolean)]
MegatronSplit = Annotated[str, AfterValidator(_check_split)]
Cron = Annotated[str, AfterValidator(_check_cron)]
Encoding = Annotated[str, AfterValidator(_check_encoding)]
LibraryOptions = Annotated[dict[str, Any], BeforeValidator(_typed_scalars)]
TemplateVariables = Annotated[dict[str, JsonValue], BeforeValidator(_typed_scalars)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, defer_build=True)

    def given(self, *keys: str) -> list[str]:
        return [key for key in keys if getattr(self, key) is not None]
