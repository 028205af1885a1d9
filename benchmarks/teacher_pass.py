"""The annotate step beside bare forward passes, and the memory of a model's worker as the data grows.

The passes take turns in one process, with GPT-2 loaded and one thread, and are compared by CPU time.
"""

import itertools
import json
import shutil
import statistics
import subprocess
import sys
import time
from concurrent.futures import Future
from pathlib import Path

from bench import GPT2
from tokenblend.executors.backend import WORKER_ENVIRONMENT
from tokenblend.flows.dag import run_dag
from tokenblend.flows.launch import run_with
from tokenblend.flows.runners import InLine
from tokenblend.run.context import make_context
from tokenblend.spec.loading import load_spec

_TOP_K, _SEQ_LENGTH, _BATCH_TOKENS = 32, 1024, 2048
_TIMED_TOKENS = 5000
_MEMORY_TOKENS = (100, 10_000, 100_000)
_PEAK_KB = "int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"


def teacher_pass(bench):
    bench.empty()
    command = [sys.executable, __file__, bench.corpus.kind("prose"), bench.work, str(bench.repeats)]
    subprocess.run(command, env=bench.env | WORKER_ENVIRONMENT, check=True)


class _InThisProcess:
    count = 1

    def submit(self, function, *arguments, preload=None):
        future = Future()
        future.set_result(function(*arguments))
        return future

    def close(self):
        pass


def _paragraphs(prose, tokenizer, tokens):
    """Every 50th paragraph, so that they come from many pages, each with its ids."""
    with open(prose) as lines:
        every = (text for line in lines for text in json.loads(line)["text"].split("\n\n") if len(text) > 40)
        found = {}
        for text in itertools.islice(every, 0, None, 50):
            if len(ids := [*tokenizer.encode(text), tokenizer.eos_token_id]) <= _SEQ_LENGTH and text not in found:
                found[text] = ids
                tokens -= len(ids)
            if tokens <= 0:
                return found


def _run(work, texts, model, backend=None, afterwards=lambda context, outcome: None):
    """Run a blend from an empty teacher's cache, without Prefect."""
    (work / "texts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    for made in ("out", "store/predictions", "store/annotated"):
        shutil.rmtree(work / made, ignore_errors=True)
    blend = {"tokenizer": GPT2, "output_dir": work / "out", "store": work / "store", "workers": 1}
    blend |= {"teacher": {"model": model, "top_k": _TOP_K}, "trainer": {"seq_length": _SEQ_LENGTH}}
    context = make_context(load_spec(blend | {"sources": [{"path": work / "texts.jsonl"}]}), backend=backend)

    def run():
        outcome = run_dag(context, InLine())
        afterwards(context, outcome)
        return outcome

    result = run_with(context, run)
    assert result.status == "complete", result
    return result.sources[0].teacher_tokens_computed


def _forward(network, batches):
    import torch

    with torch.inference_mode():
        for batch in batches:
            ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, batch)), batch_first=True)
            network(ids, use_cache=False).logits.log_softmax(-1).topk(_TOP_K)


def _by_length(contexts):
    """Batches in which no context is padded by more than a tenth."""
    batches = []
    for context in sorted(contexts, key=len, reverse=True):
        longest = len(batches[-1][0]) if batches else 0
        if longest and (len(batches[-1]) + 1) * longest <= _BATCH_TOKENS and len(context) >= 0.9 * longest:
            batches[-1].append(context)
        else:
            batches.append([context])
    return batches


def _speed(prose, work, repeats, tokenizer):
    from transformers import AutoModelForCausalLM

    documents, network = _paragraphs(prose, tokenizer, _TIMED_TOKENS), AutoModelForCausalLM.from_pretrained(GPT2)
    contexts = list(documents.values())
    tokens = sum(map(len, contexts))

    def step():
        assert _run(work, documents, GPT2, _InThisProcess) == tokens

    passes = {
        "a bare batched pass with top-k": lambda: _forward(network, _by_length(contexts)),
        "one document at a time": lambda: _forward(network, [[context] for context in contexts]),
        "a whole run with the annotate step": step,
    }
    _run(work, ["Load the model."], GPT2, _InThisProcess)
    _forward(network, [contexts[:1]])
    seconds = {name: [] for name in passes}
    for _, (name, run) in itertools.product(range(repeats), passes.items()):
        started = time.process_time()
        run()
        seconds[name].append(time.process_time() - started)
    bare, *_ = medians = [statistics.median(times) for times in seconds.values()]
    for (name, times), median in zip(seconds.items(), medians, strict=True):
        note = f"{median / bare:.2f}x; {tokens / median:,.0f} tokens a second; {min(times):.1f} to {max(times):.1f} s"
        print(f"| {name}, {len(contexts)} paragraphs of {tokens:,} tokens | {median:.1f} s | | {note} |", flush=True)


def _memory(prose, work, tokenizer):
    """A tiny body with GPT-2's vocabulary, so that the weights hide neither a batch's logits nor any growth."""
    from transformers import GPT2Config, GPT2LMHeadModel

    GPT2LMHeadModel(GPT2Config(n_embd=16, n_layer=1, n_head=2)).save_pretrained(work / "tiny")
    tokenizer.save_pretrained(work / "tiny")
    peaks = []

    def ask_for_peak(context, outcome):
        peaks.extend(peak for _, peak in context.workers_for(outcome.resolved.teacher).run(eval, [_PEAK_KB]))

    for wanted in _MEMORY_TOKENS:
        tokens = _run(work, _paragraphs(prose, tokenizer, wanted), str(work / "tiny"), afterwards=ask_for_peak)
        print(f"| a model's worker after {tokens:,} tokens | | {peaks[-1] * 1024 / 1e6:,.0f} MB | |", flush=True)


def main(prose, work, repeats):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(GPT2)
    _speed(prose, Path(work), int(repeats), tokenizer)
    _memory(prose, Path(work), tokenizer)


if __name__ == "__main__":
    main(*sys.argv[1:])
