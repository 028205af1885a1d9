"""Runs in Megatron-Bridge's environment: its launcher or ModelOpt's distill.py, then its loaders, on the CPU."""

import contextlib
import importlib
import itertools
import os
import re
import shlex
import signal
import sys
import tempfile
from concurrent.futures import Executor, Future
from functools import partial
from unittest import mock

import without_cuda  # noqa: F401

# isort: split
import datasets
import huggingface_hub
import torch
from megatron.bridge import AutoBridge, recipes
from megatron.bridge.data.builders import GPTSFTDatasetConfig
from megatron.bridge.data.loaders import build_train_valid_test_data_loaders
from megatron.bridge.data.utils import get_dataset_provider
from megatron.bridge.models.gpt_provider import GPTModelProvider
from megatron.bridge.recipes.common import _pretrain_common, _sft_common
from megatron.bridge.training.config import runtime_config_update
from megatron.bridge.training.post_training.distillation import ModelOptDistillConfig
from megatron.bridge.training.state import TrainState
from megatron.bridge.training.tokenizers.tokenizer import build_tokenizer
from megatron.bridge.training.utils.omegaconf_utils import process_config_with_overrides
from megatron.core.datasets import blended_megatron_dataset_builder
from torch.testing._internal.distributed.fake_pg import FakeStore

datasets.config.HF_HUB_OFFLINE = huggingface_hub.constants.HF_HUB_OFFLINE = True  # as on a node of a cluster

HANG_SECONDS = 5


class OnTheCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords = {key: value for key, value in (keywords or {}).items() if key != "device"}
        return function(*arguments, **keywords)


class InThisThread(Executor):
    """Only the main thread can be interrupted when it hangs."""

    def submit(self, function, *arguments):
        (future := Future()).set_result(function(*arguments))
        return future


def script(folder, name):
    sys.path.insert(0, folder)
    return importlib.import_module(name)


def hung(*_):
    raise TimeoutError("It hangs.")


def served(config):
    """Do what `pretrain` does for the data. Give a pass over the training data, and a batch or a pass of validation."""
    config.dataset.num_workers, config.dataset.persistent_workers, config.dataset.pin_memory = 0, False, False
    runtime_config_update(config)
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    tokenizer, provider = build_tokenizer(config.tokenizer), get_dataset_provider(config.dataset)
    is_finite = isinstance(config.dataset, GPTSFTDatasetConfig)
    if is_finite:
        provider = partial(provider, tokenizer=tokenizer)
    else:
        config.dataset.tokenizer = tokenizer
        blended_megatron_dataset_builder.ThreadPoolExecutor = lambda **_: InThisThread()
        signal.signal(signal.SIGVTALRM, hung)
        signal.setitimer(signal.ITIMER_VIRTUAL, HANG_SECONDS)  # of its own CPU time, so a busy machine is no hang
    with OnTheCpu():
        train, valid, _ = build_train_valid_test_data_loaders(
            config, state := TrainState(), provider, torch.distributed.group.WORLD
        )
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    evaluates = state.do_valid and config.validation.eval_interval
    assert not state.do_test
    return {
        "train": rows(train, None if is_finite else config.train.train_iters * config.train.global_batch_size),
        "valid": rows(valid, None if is_finite else 100) if evaluates else None,
    }


def rows(loader, batches):
    return [
        {name: values[row].tolist() for name, values in batch.items() if torch.is_tensor(values) and values.ndim}
        for batch in itertools.islice(loader, batches)
        for row in range(len(batch["tokens"]))
    ]


def tiny_model(*_, **__):
    fusions = {"gradient_accumulation_fusion": False, "cross_entropy_loss_fusion": False}
    return GPTModelProvider(num_layers=1, hidden_size=8, num_attention_heads=1, seq_length=32, **fusions)


def shipped_recipe(name):
    """Build a recipe without downloading its model's config."""
    AutoBridge.from_hf_pretrained = lambda *_, **__: mock.Mock(to_megatron_provider=tiny_model)
    return getattr(recipes, name)()


def fine_tuning_recipes():
    """Name one of Bridge's recipes for each way in which they set up text for fine-tuning."""
    found = {}
    for name in sorted(filter(re.compile(r"_(sft|peft)_(.+_)?config$").search, dir(recipes))):
        with contextlib.suppress(Exception):  # it needs more of its model than a stand-in has
            recipe = shipped_recipe(name)
            if isinstance(recipe.dataset, GPTSFTDatasetConfig):
                found.setdefault(re.sub(r"[1-9]\d*", "N", repr([recipe.dataset, recipe.validation])), name)
    return list(found.values())


def launch(checkout, arguments, tokenizer, mode, data_of=None, recipe_has=""):
    """Start run_recipe.py on Bridge's base recipe with a tiny model. The last two arguments change that recipe."""
    recipe = _pretrain_common() if mode == "pretrain" else _sft_common()
    recipe.model = tiny_model()
    recipe.tokenizer.tokenizer_type, recipe.tokenizer.tokenizer_model = "HuggingFaceTokenizer", tokenizer
    recipe.train.train_iters, recipe.train.global_batch_size, recipe.train.micro_batch_size = 600, 1, 1
    if data_of:
        shipped = shipped_recipe(data_of)
        recipe.dataset, recipe.validation = shipped.dataset, shipped.validation
    recipe = process_config_with_overrides(recipe, cli_overrides=recipe_has.split())
    launcher, configs = script(f"{checkout}/scripts/training", "run_recipe"), []
    launcher.load_recipe = lambda *_, **__: recipe
    launcher.run_config = lambda config, **_: configs.append(config)
    here = os.getcwd()
    launcher.main(["--model", "tiny", "--mode", mode, *shlex.split(arguments)])
    os.chdir(here)  # it moves to its checkout
    return served(*configs)


def distil(checkout, arguments, model):
    """Start ModelOpt's distill.py, with the model as student and teacher."""
    program, configs = script(f"{checkout}/examples/megatron_bridge", "distill"), []
    program.distill = configs.append
    program.ModelOptDistillConfig = lambda **_: ModelOptDistillConfig()  # the checkout's may be another release's
    models = ["--student_hf_path", model, "--teacher_hf_path", model, "--output_dir", tempfile.mkdtemp(dir=".")]
    sys.argv = ["distill.py", *models, "--train_iters", "600", "--gbs", "1", *shlex.split(arguments, comments=True)]
    program.main(program.get_args())
    [config] = configs
    config.model.apply_rope_fusion = config.model.gradient_accumulation_fusion = False  # they need CUDA
    return served(config)
