"""Runs modded-nanogpt's train_gpt.py from its loader on: the schedule, the warm-up, and every step and validation.

Its model and optimizer need a GPU, so stand-ins take the batches.
"""

import contextlib
import io
import re
from pathlib import Path
from unittest import mock

import numpy as np
import torch

_IMPORTS = """
import copy, gc, glob, math, os, sys, threading, time, uuid
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
"""
_MARK = "args = Hyperparameters()\n"


def run(checkout, lines, world_size, counted_ids):
    """Give the steps taken by the last rank, and how often it trained on each of some ids."""
    source = Path(checkout, "train_gpt.py").read_text()
    assert source.count(_MARK) == 1 and _MARK.strip() in lines
    [rounding] = re.findall(r"def next_multiple_of_n.*\n.*\n", source)
    source = source[source.index("def _load_data_shard") :].replace(_MARK, f"{_MARK}{lines}\n")
    source = source.replace('device="cuda"', 'device="cpu"').replace("pin_memory=True", "pin_memory=False")

    counts, model = np.zeros(2**16, np.int64), mock.MagicMock()

    def forward(inputs, targets, document_ends, *_):
        if model.is_training:
            counts[:] += np.bincount(inputs, minlength=len(counts))
        assert len(inputs) == len(targets) == document_ends[-1]
        return torch.zeros(1, requires_grad=True)

    model.side_effect = forward
    model.train.side_effect = lambda: setattr(model, "is_training", True)
    model.eval.side_effect = lambda: setattr(model, "is_training", False)
    model.load_state_dict.side_effect = lambda _: counts.fill(0)  # the warm-up is over
    model.state_dict.return_value = {}
    stand_ins = ["GPT", "NorMuonAndAdam", "ForwardScheduleConfig", "build_prefix_table", "triton", "dist"]
    scope = {name: mock.MagicMock() for name in stand_ins} | {"torch": torch, "np": np, "Tensor": torch.Tensor}
    scope["NorMuonAndAdam"]().state_dict.return_value = {}
    scope["dist"].get_rank.return_value, scope["dist"].get_world_size.return_value = world_size - 1, world_size
    scope |= {"nn": torch.nn, "device": "cpu", "code": "", "master_process": False, "rank": world_size - 1}
    scope |= {"world_size": world_size, "grad_accum_steps": 8 // world_size, "grad_scale": 1, "__name__": __name__}
    scope["_sparse_comms_active"], scope["triton"].__version__ = lambda: False, "none"
    with (
        mock.patch.multiple(torch, cuda=mock.MagicMock(), compile=lambda *_, **__: model),
        mock.patch("subprocess.run"),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        exec(_IMPORTS + rounding + source, scope)
    return {"steps": scope["step"], "counts": counts[counted_ids].tolist()}
