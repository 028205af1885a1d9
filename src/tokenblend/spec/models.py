"""Defines the keys that say which model runs, and where. The field docstrings become the JSON Schema's descriptions."""

import os
import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from tokenblend.spec.values import Count, Section, Text

API_KEY_VARIABLE = "VLLM_API_KEY"
MOST_TOP_K = 4096


def _check_url(url: str) -> str:
    if not re.fullmatch(r"https?://[^\s/@?#]+(/[^\s?#]*)?", url):
        raise ValueError(f"expected an address such as http://HOST:8000. A key goes in the variable {API_KEY_VARIABLE}")
    return url.rstrip("/").removesuffix("/v1")


def _check_device(device: str) -> str:
    if not re.fullmatch(r"auto|spread|cpu|mps|cuda(:\d+)?", device):
        raise ValueError("expected auto, spread, cpu, cuda, cuda:N or mps")
    return device


class ModelOptions(Section):
    revision: Text | None = None
    """A branch, tag or commit on the Hub. With `url`, any label: a new one starts a new cache."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """`auto` is bfloat16 on a GPU that has it, and float32 otherwise."""
    device: Annotated[str, AfterValidator(_check_device)] = "auto"
    """`auto` is a worker for each GPU, or else the CPU. `spread` is one model over all GPUs. Also `cpu` or `cuda:N`."""
    url: Annotated[str, AfterValidator(_check_url)] | None = None
    """A vLLM server that runs the model."""

    @model_validator(mode="after")
    def _runs_in_one_place(self) -> Self:
        if self.url and (self.dtype, self.device) != ("auto", "auto"):
            raise ValueError("with `url`, the server chooses `dtype` and `device`; remove them")
        return self


class Teacher(ModelOptions):
    model: Text
    """A Hub id or a folder. With `url`, the name that the server knows."""
    top_k: Annotated[Count, Field(le=MOST_TOP_K)] = 32
    """How many of the likeliest tokens are kept for each position."""

    @model_validator(mode="after")
    def _folders_have_no_revision(self) -> Self:
        if self.revision and os.path.isabs(self.model) and not self.url:
            raise ValueError("`revision` goes with a Hub id, and `model` is a folder; remove it")
        return self
