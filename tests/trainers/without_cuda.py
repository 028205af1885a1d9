"""Lets Megatron-Bridge be imported without the libraries that need CUDA to build. Only its layers use them."""

import sys
from unittest import mock

import megatron.core.extensions.transformer_engine as layers
import modelopt.torch  # noqa: F401  (it must find them absent)
import torch

for name, value in list(vars(layers).items()):
    if name.startswith("TE") and (value is None or isinstance(value, mock.Mock)):
        setattr(layers, name, type(name, (torch.nn.Module,), {}))  # Bridge derives classes from them

ABSENT = ("transformer_engine", "transformer_engine.pytorch", "fla", "fla.modules")
sys.modules |= {name: mock.MagicMock(__spec__=mock.Mock()) for name in ABSENT}
