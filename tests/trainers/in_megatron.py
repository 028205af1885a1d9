"""Runs in Megatron's environment: its own parser, dataset builder, loaders and loss, as one rank on the CPU."""

import contextlib
import os
import shlex
import sys

import torch
from megatron.core import parallel_state
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
from megatron.core.utils import flatten_batch_for_packed_sequences
from megatron.training import arguments as parser
from megatron.training import get_train_state, training
from megatron.training.argument_utils import gpt_data_config_from_args, pretrain_cfg_container_from_args
from megatron.training.config.container import update_train_iters
from megatron.training.datasets.providers import build_gpt_datasets
from megatron.training.distillation import LossFuncCallable, StudentLogitsCapture
from megatron.training.global_vars import initialize_runtime_services, set_run_config
from megatron.training.losses import build_loss_func
from megatron.training.models.gpt import GPTModelBuilder
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import GPT2LMHeadModel

MODEL = (
    "--num-layers 1 --hidden-size 8 --num-attention-heads 1 --max-position-embeddings 1024 --lr 0.1 --num-workers 0 "
    "--transformer-impl local --no-one-logger --tokenizer-type HuggingFaceTokenizer"
)
WITHOUT_CUDA = (
    "--use-cpu-initialization --no-gradient-accumulation-fusion --no-masked-softmax-fusion --no-persist-layer-norm "
    "--no-bias-gelu-fusion --no-bias-dropout-fusion --no-rope-fusion --disable-jit-fuser"
)


def start(arguments, tokenizer, rank, ranks):
    """Do what `pretrain` does before it builds a model. The other ranks are absent, and a collective does nothing."""
    os.environ |= {"RANK": str(rank), "WORLD_SIZE": str(ranks)}
    sys.argv = ["pretrain_gpt.py", *MODEL.split(), "--tokenizer-model", tokenizer, *shlex.split(arguments)]
    parser.get_device_arch_version = lambda: 10  # it needs a GPU
    args = parser.parse_and_validate_args()
    config = pretrain_cfg_container_from_args(args, data_cfg=gpt_data_config_from_args(args))
    config.validate()
    set_run_config(config)
    config.finalize()
    initialize_runtime_services(args, training=True)
    update_train_iters(config.train)
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    parallel_state.initialize_model_parallel(
        context_parallel_size=args.context_parallel_size, create_gloo_process_groups=False
    )
    return config


def loaders():
    flags = {}
    training.broadcast_data_flags = flags.update  # it needs a GPU
    return *training.build_train_valid_test_data_loaders(build_gpt_datasets), flags


def load(arguments, tokenizer):
    """Count the batches that Megatron would train and evaluate on. None is a loader that it would crash on."""
    start(arguments, tokenizer, 0, 1)
    train, valid, test, flags = loaders()
    evaluated = [*(valid if flags["do_valid"] else []), *([test] if flags["do_test"] else [])]
    return {"train": len(list(train)), "evaluated": [loader and len(list(loader)) for loader in evaluated]}


def train(arguments, tokenizer):
    """Train Megatron's own GPT on each micro batch, then evaluate it. The loop and the optimizer need a GPU."""
    torch.cuda.current_device = lambda: "cpu"
    CudaRNGStatesTracker.fork = lambda *_: contextlib.nullcontext()
    config = start(f"{WITHOUT_CUDA} {arguments}", tokenizer, 0, 1)
    batches, valid, _, flags = loaders()
    model = GPTModelBuilder(config.model).build_model(ProcessGroupCollection.use_mpu_process_groups())
    optimizer, loss_of = torch.optim.Adam(model.parameters(), config.optimizer.lr), build_loss_func(config)

    def step(batch):
        losses = model(batch["tokens"], batch["position_ids"], batch["attention_mask"], labels=batch["labels"])
        loss, tokens, _ = loss_of(batch["loss_mask"], losses, model=model)
        if model.training:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return loss.item() / int(tokens)

    losses = list(map(step, batches))
    model.eval()
    return {"train": losses, "valid": [step(next(iter(loader))) for loader in valid] if flags["do_valid"] else []}


def contexts(arguments, tokenizer):
    """Give the stretches of the training samples in which tokens attend to each other."""
    start(arguments, tokenizer, 0, 1)
    return [
        [piece.tolist() for piece in batch["tokens"][0].split(batch["cu_seqlens"][0].diff().tolist()) if len(piece)]
        for batch in loaders()[0]
    ]


class Student(torch.nn.Module):
    """The teacher in the student's place. It reads each stretch between Megatron's `cu_seqlens` alone."""

    def __init__(self, teacher, padded_vocabulary):
        super().__init__()
        self.teacher, self.output_layer = GPT2LMHeadModel.from_pretrained(teacher), torch.nn.Identity()
        self.padded_vocabulary = padded_vocabulary

    def train(self, mode=True):
        self.training = self.output_layer.training = mode  # without the teacher's dropout

    @torch.no_grad()
    def forward(self, batch, shift):
        lengths = [length for length in batch["cu_seqlens"][0].diff().tolist() if length]
        pieces = zip(batch["tokens"].split(lengths, 1), batch["position_ids"].split(lengths, 1), strict=True)
        logits = torch.cat([self.teacher(ids, position_ids=positions).logits[0] for ids, positions in pieces])
        logits = torch.nn.functional.pad(logits, (0, max(0, self.padded_vocabulary - logits.shape[1])), value=-1e4)
        self.output_layer(logits.roll(shift, 0)[:, None])
        return torch.nn.functional.cross_entropy(logits, batch["labels"][0], reduction="none")[None]


def distil(arguments, tokenizer, teacher, steps, rank=0, ranks=1, shift=0):
    """Give the distillation loss a token for each of a rank's micro batches in the steps from `steps[0]` on."""
    config = start(arguments, tokenizer, rank, ranks)
    state, batch_size = get_train_state(), config.train.global_batch_size
    state.iteration, state.consumed_train_samples = steps[0], steps[0] * batch_size
    train, valid, _, flags = loaders()
    student, loss_of = Student(teacher, config.tokenizer.padded_vocab_size), build_loss_func(config)
    assert isinstance(loss_of.keywords["loss_func"], LossFuncCallable)
    StudentLogitsCapture().attach_hooks(student)

    def report(batch):
        batch = flatten_batch_for_packed_sequences(batch)
        return loss_of(batch["loss_mask"], student(batch, shift), model=student)[2]

    batches, losses = iter(train), []
    for _ in range(*steps):
        student.train()
        for _ in range(batch_size // config.train.micro_batch_size // parallel_state.get_data_parallel_world_size()):
            loss, tokens = report(next(batches))["logits distillation loss"].tolist()
            losses.append(loss / tokens)
        state.consumed_train_samples += batch_size
        if flags["do_valid"]:
            student.eval()
            assert list(report(next(iter(valid[0])))) == ["lm loss"]
    return losses
