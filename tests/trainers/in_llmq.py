"""Runs llmq's scripts/train.py with its own parser, patterns and loops. Its compiled module needs CUDA to build."""

import os
import sys
from pathlib import Path
from unittest import mock

import numpy as np


class DataLoader:
    """Counts chunks by the rules of llmq's loader, for one file. That never serves the last."""

    def __init__(self, files, chunk_tokens, seed):
        [self.file] = files
        self.seed, self.num_tokens, self.served = seed, int(np.fromfile(self.file, "<i4", 5)[4]), 0
        self.num_chunks = (self.num_tokens - 1) // chunk_tokens

    def has_next(self, chunks=1):
        return self.served + chunks < self.num_chunks

    def load_batch(self, inputs, targets):
        if not self.has_next():
            raise RuntimeError("No more files to load")
        self.served += 1

    def advance_epoch(self, *_):
        self.served = 0

    set_state = advance_epoch


def train(checkout, start, words, edit):
    """Give the files that it opens, and how often it calls the model. `edit` is a text and its replacement."""
    os.chdir(start)
    compiled = mock.MagicMock(**{"get_num_gpus.return_value": 1, "DataLoader.side_effect": DataLoader})
    model = compiled.LLMQTrainer.from_pretrained()
    model.validate.return_value = 1.0, 1.0
    compiled._pyllmq, compiled.__path__ = compiled, [f"{checkout}/src/binding/python"]
    compiled.__spec__ = None
    sys.modules |= {"pyllmq": compiled, "wandb": mock.MagicMock()}
    compiled.LogVerbosity.DEFAULT = "DEFAULT"
    __import__("pyllmq.training")
    for name in ("TrainingConfig", "CosineLRSchedule", "training_logger_context", "add_training_args"):
        setattr(compiled, name, getattr(compiled.training, name))
    sys.argv = ["train.py", *words]
    exec(Path(checkout, "scripts/train.py").read_text().replace(*edit), {"__name__": "__main__"})
    return {
        "files": [os.path.realpath(file) for call in compiled.DataLoader.call_args_list for file in call.args[0]],
        "calls": {name: getattr(model, name).call_count for name in ("step", "validate", "export_model")},
    }
