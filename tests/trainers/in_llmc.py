"""Runs llm.c's train_gpt2.py and train_llama3.py on the CPU, with a small model in place of theirs."""

import sys
import textwrap
from pathlib import Path
from unittest import mock

import torch

_SMALL = "--batch_size 2 --sequence_length 16 --total_batch_size 32 --write_tensors 0"
_STEPS = "--num_iterations 4 --val_loss_every 4 --val_max_steps 1"


def train(checkout, script, words):
    """Give the inputs and the loss of each batch, by split."""
    sys.modules["tiktoken"] = sys.modules["tiktoken.load"] = mock.MagicMock()  # it would download, and only decodes
    definitions, main = Path(checkout, script).read_text().split('if __name__ == "__main__":')
    exec(definitions, scope := {"__name__": __name__})
    sizes = {"n_layer": 1, "n_head": 1, "n_embd": 8, "vocab_size": 50_257}
    if script == "train_gpt2.py":
        model = scope["GPT"](scope["GPTConfig"](**sizes))
        scope["GPT"].from_pretrained = lambda _: model
    else:
        model = scope["LLaMA"](scope["LlamaConfig"](**sizes, n_kv_head=1, use_kv=False, multiple_of=8))
        scope["LLaMA"].from_pretrained_llama3_hf = lambda _: model
        main = main.replace("device_type in {'cuda'}", "True")
    batches = {"train": [], "valid": []}
    model.register_forward_hook(
        lambda _, given, made: batches["train" if model.training else "valid"].append(
            [given[0].flatten().tolist(), made[1].item()]
        )
    )
    sys.argv = [script, *words, *_SMALL.split(), *_STEPS.split(), "--device", "cpu"]
    with mock.patch.object(torch.cuda, "max_memory_allocated", return_value=0):
        exec(textwrap.dedent(main), scope)
    return batches
