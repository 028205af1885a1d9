"""Trains a small student from the teacher's cache, beside a live teacher and none, and times `load`. One CPU core.

    python benchmarks/run.py student

All three get the same first weights and the same batches for a seed. See docs/performance.md.
"""

import statistics
import subprocess
import sys
import time

import tokenblend
from bench import row
from loop import write_passages

TEACHER, TOP_K, SEEDS = "distilbert/distilgpt2", 32, 3
TOKENS, VALID_TOKENS, SEQ_LENGTH = 24_000, 3_000, 256
WIDTH, LAYERS, LEARNING_RATE, WARM_UP_STEPS = 64, 2, 0.005, 10
LOAD_TOKENS = 2_000_000


def student(bench):
    """The suite."""
    bench.cache_tokenizer(TEACHER)
    passages = write_passages(bench.corpus, "prose", bench.work / "prose.jsonl")
    keys = {"tokenizer": TEACHER, "target_tokens": TOKENS, "validation": {"tokens": VALID_TOKENS}}
    keys |= {"trainer": {"seq_length": SEQ_LENGTH}, "workers": 1}
    run = with_and_without_teacher(bench, passages, "short", keys)
    row(f"DistilGPT-2 on {TOKENS + VALID_TOKENS:,} tokens", run, f"{sum(run.cpu_seconds.values()):.0f} s of CPU")
    keys = {"tokenizer": TEACHER, "target_tokens": 6_000, "trainer": {"seq_length": 1024}, "workers": 1}
    with_and_without_teacher(bench, bench.corpus.kind("prose"), "long", keys)
    subprocess.run([sys.executable, __file__, bench.work], env=bench.env, check=True)


def with_and_without_teacher(bench, path, name, keys):
    bench.tokenblend([path], **keys, output_dir=f"{name}-plain")
    return bench.tokenblend([path], **keys, output_dir=name, teacher={"model": TEACHER, "top_k": TOP_K})


def tokens_a_second(folder, seq_length):
    """Padding does not count. The samples come again and again, and none is kept."""
    dataset = tokenblend.load(folder, seq_length=seq_length)
    tokens = sum(int((sample["labels"] != -100).sum()) for sample in dataset)
    passes, started = LOAD_TOKENS // tokens, time.process_time()
    for index in range(passes * len(dataset)):
        dataset[index % len(dataset)]
    return passes * tokens / (time.process_time() - started)


def time_load(work):
    print(f"\n| `load`, tokens a second a core | Without a teacher | With its top {TOP_K} |\n|---|--:|--:|")
    for case, name, length in (("Documents", "long", 1024), ("Passages", "short", SEQ_LENGTH)):
        rates = (f"{tokens_a_second(f'{work}/{folder}', length) / 1e6:.1f}M" for folder in (f"{name}-plain", name))
        print(f"| {case}, in samples of {length:,} | {' | '.join(rates)} |", flush=True)


def logits_of(model, batch):
    return model(input_ids=batch["input_ids"], position_ids=batch["position_ids"], use_cache=False).logits


def labels_of(batch):
    """The next token for each position, or -100 where `distillation_loss` has no target either."""
    labels = batch["labels"].masked_fill(batch["position_ids"] == 0, -100)
    return labels.roll(-1, 1).flatten()


def cross_entropy(logits, batch):
    import torch

    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels_of(batch))


def live_loss(teacher):
    """Forward KL over the whole vocabulary."""
    import torch

    def loss(logits, batch):
        with torch.no_grad():
            target = logits_of(teacher, batch).flatten(0, 1).softmax(-1)
        losses = torch.nn.functional.cross_entropy(logits.flatten(0, 1), target, reduction="none")
        return losses[labels_of(batch) != -100].mean()  # the teacher's entropy moves no gradient

    return loss


def train(folder, loss, seed):
    """Make one pass over the blend. Gives the held-out cross-entropy and KL, and the CPU seconds of training."""
    import torch
    from torch.utils.data import DataLoader
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(seed)
    sizes = {"n_positions": SEQ_LENGTH, "n_embd": WIDTH, "n_layer": LAYERS, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0))
    batches = DataLoader(tokenblend.load(folder, seq_length=SEQ_LENGTH, seed=seed))
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / WARM_UP_STEPS, 1 - step / len(batches))
    )
    started = time.process_time()
    for batch in batches:
        loss(logits_of(model, batch), batch).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    seconds = time.process_time() - started

    sums, targets = torch.zeros(2), 0
    with torch.no_grad():
        for batch in DataLoader(tokenblend.load(folder, "valid", seq_length=SEQ_LENGTH)):
            logits, count = logits_of(model, batch), int((labels_of(batch) != -100).sum())
            sums += count * torch.stack([cross_entropy(logits, batch), tokenblend.distillation_loss(logits, batch)])
            targets += count
    return *(sums / targets).tolist(), seconds


def compare_students(work):
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(1)
    losses = {
        "No teacher": cross_entropy,
        f"The cache, top {TOP_K}": tokenblend.distillation_loss,
        "A live teacher, all ids": live_loss(AutoModelForCausalLM.from_pretrained(TEACHER)),
    }
    runs = [[train(f"{work}/short", loss, seed) for loss in losses.values()] for seed in range(SEEDS)]
    print("\n| Student of | Cross-entropy, by seed | KL to the teacher, by seed | CPU a run |\n|---|---|---|--:|")
    for case, by_seed in zip(losses, zip(*runs, strict=True), strict=True):
        entropies, divergences, seconds = zip(*by_seed, strict=True)
        cells = (", ".join(f"{value:.2f}" for value in values) for values in (entropies, divergences))
        print(f"| {case} | {' | '.join(cells)} | {statistics.median(seconds):.0f} s |")


if __name__ == "__main__":
    time_load(sys.argv[1])
    compare_students(sys.argv[1])
