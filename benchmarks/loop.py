"""Closes the experiment loop on real text, on one CPU: sweep, train, fit, and train on the result.

    python benchmarks/run.py loop

It starts once from poor weights and once from good ones. It uses only the public interface, so it is also an
example of the whole loop. See docs/experiments.md.
"""

import argparse
import csv
import itertools
import json
import math
import statistics
import subprocess
import sys
import time
from pathlib import Path

import yaml

import tokenblend
from corpus import KINDS, Corpus

BASELINES = {"poor": (85, 5, 5, 5), "good": (25, 25, 25, 25)}
"""The weights of the four kinds of text. The metric is the mean of their losses, so equal weights are hard to beat."""
VARIANTS, SEEDS = 20, 4
PROXY_TOKENS, REAL_TOKENS, VALID_TOKENS = 80_000, 240_000, 8_000
VOCABULARY, WIDTH, SEQ_LENGTH, BATCH, LEARNING_RATE = 1024, 48, 32, 16, 0.01


def loop(bench):
    """The suite. A process of its own gives it the benchmarks' Prefect home and cache."""
    bench.empty()
    subprocess.run([sys.executable, __file__, bench.corpus.folder, bench.work], env=bench.env, check=True)


def write_passages(corpus, kind, path):
    """Keep every tenth passage of 300 characters. Of whole documents, a budget this small would hold about twenty."""
    passages = (text[at : at + 300] for text in corpus.texts(corpus.kind(kind)) for at in range(0, len(text), 300))
    with path.open("w") as file:
        file.writelines(json.dumps({"text": text}) + "\n" for text in itertools.islice(passages, 0, None, 10))
    return path


def train_tokenizer(corpus, files, folder):
    """With a large vocabulary, a tiny model would spend all its time on the output layer."""
    from tokenizers import ByteLevelBPETokenizer
    from transformers import PreTrainedTokenizerFast

    texts = (text for file in files for text in itertools.islice(corpus.texts(file), 0, None, 10))
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(texts, VOCABULARY, special_tokens=["<eos>"], show_progress=False)
    trained.save(str(file := folder.with_suffix(".json")))
    PreTrainedTokenizerFast(tokenizer_file=str(file), eos_token="<eos>").save_pretrained(folder)


def train(output_dir, seed):
    """Train a one-layer transformer for one pass over a blend. Returns its validation loss on each source."""
    import torch
    from torch.utils.data import DataLoader
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.set_num_threads(1)
    torch.manual_seed(seed)
    sizes = {"vocab_size": VOCABULARY, "n_positions": SEQ_LENGTH, "n_embd": WIDTH, "n_layer": 1, "n_head": 2}
    plain = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "bos_token_id": 0, "eos_token_id": 0}
    model = GPT2LMHeadModel(GPT2Config(**sizes, **plain, activation_function="gelu", initializer_range=0.1))

    def token_losses(batch):
        """Each sample's sum of losses, and how many tokens it has to predict."""
        labels = batch["labels"][:, 1:]
        logits = model(batch["input_ids"][:, :-1]).logits
        losses = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
        return losses.view_as(labels).sum(1), (labels != -100).sum(1)

    batches = DataLoader(tokenblend.load(output_dir, seq_length=SEQ_LENGTH + 1, seed=seed), BATCH, drop_last=True)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 20, 1 - step / len(batches)))
    for batch in batches:
        losses, counts = token_losses(batch)
        (losses.sum() / counts.sum()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()

    valid = tokenblend.load(output_dir, "valid", seq_length=SEQ_LENGTH + 1)
    totals = torch.zeros(len(valid.sources), 2)
    with torch.no_grad():
        for batch in DataLoader(valid, 2 * BATCH):
            totals.index_add_(0, batch["source_id"], torch.stack(token_losses(batch), dim=1))
    return {source: float(loss / count) for source, (loss, count) in zip(valid.sources, totals, strict=True)}


def write_blend(path, **keys):
    path.write_text(yaml.safe_dump(keys, sort_keys=False))
    return path


def search(base):
    """Train on each variant of a sweep, and fit their losses."""
    swept, losses = tokenblend.sweep(base, variants=VARIANTS), base.with_name("losses.csv")
    with losses.open("w", newline="") as file:
        table = csv.DictWriter(file, ["run", *KINDS])
        table.writeheader()
        for variant in swept.variants:
            table.writerow({"run": variant.name, **train(variant.output_dir, variant.seed)})
    return tokenblend.fit(f"{swept.output_dir}/weights.csv", losses, output=base.with_name("fitted.yaml"))


def large_runs(base, name, weights):
    """Train at the real budget, with seeds that the search did not use. Returns each run's mean loss."""
    keys = {"target_tokens": REAL_TOKENS, "simulate_tokens": None, "weights": weights}
    blend = write_blend(base.with_name(f"{name}.yaml"), extends=str(base), output_dir=f"out-{name}", **keys)
    output_dir = tokenblend.prepare(blend).output_dir
    return [statistics.mean(train(output_dir, seed).values()) for seed in range(1, SEEDS + 1)]


def with_error(values):
    return f"{statistics.mean(values):.3f} ± {statistics.stdev(values) / math.sqrt(len(values)):.3f}"


def from_baseline(base):
    """Give a column of the table. The candidate is trained on even if the verdict is to keep the baseline."""
    fitted = search(base)
    print(*(f"{base.parent.name}: warning: {warning}\n" for warning in fitted.warnings), sep="", end="", flush=True)
    baseline = large_runs(base, "baseline", fitted.baseline.weights)
    candidate = large_runs(base, "candidate", fitted.candidate)
    gains = [before - after for before, after in zip(baseline, candidate, strict=True)]  # paired by seed
    gain = fitted.gain
    return {
        "Baseline": ", ".join(f"{share:.0%}" for share in fitted.baseline.weights.values()),
        "Candidate": ", ".join(f"{share:.0%}" for share in fitted.candidate.values()),
        "Spearman on held-out small runs": f"{fitted.cross_validation.spearman:.2f}",
        "Standard deviation of the baseline's repeats": f"{fitted.noise:.3f}",
        "Predicted gain, with its 95% interval": f"{gain.mean:.3f} ({gain.low:.3f} to {gain.high:.3f})",
        "Verdict": f"`{fitted.verdict}`",
        "Large runs: the baseline's loss": with_error(baseline),
        "Large runs: the candidate's loss": with_error(candidate),
        "Large runs: the candidate's gain": with_error(gains),
        "Gain of what `fit` wrote": with_error(gains) if fitted.verdict == "change" else "0: it is the baseline",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Corpus, help="where the texts are kept")
    parser.add_argument("work", type=lambda path: Path(path).absolute(), help="an empty folder")
    arguments = parser.parse_args()
    corpus, work, started = arguments.corpus, arguments.work, time.perf_counter()
    work.mkdir(parents=True, exist_ok=True)
    files = {kind: write_passages(corpus, kind, work / f"{kind}.jsonl") for kind in KINDS}
    train_tokenizer(corpus, files.values(), work / "tokenizer")
    columns = {}
    for name, weights in BASELINES.items():
        (work / name).mkdir()
        base = write_blend(
            work / name / "blend.yaml",
            tokenizer="../tokenizer",
            output_dir="out",
            store="../store",
            target_tokens=PROXY_TOKENS,
            simulate_tokens=REAL_TOKENS,
            validation={"tokens": VALID_TOKENS},
            shared_validation=True,
            workers=1,
            sources=[
                {"name": kind, "path": str(file), "weight": weight}
                for (kind, file), weight in zip(files.items(), weights, strict=True)
            ],
        )
        columns[name] = from_baseline(base)
    print(f"\n| Weights of {', '.join(KINDS)} | From poor weights | From good weights |\n|---|---|---|")
    for row, cell in columns["poor"].items():
        print(f"| {row} | {cell} | {columns['good'][row]} |")
    seconds = time.perf_counter() - started
    print(f"\nThe loop took {seconds:.0f} s, and {time.process_time():.0f} s of CPU in this process.\n")


if __name__ == "__main__":
    main()
