"""Every shipped blend, run by its name against small stand-ins with the layout and field names of the real data."""

import csv
import io
from pathlib import Path

import numpy as np
import pytest

from support import EOS, GPT2, SMOL, expected_ids, ids_of, jsonl, loopback, loopback_hub, run_steps, texts, texts_of
from support.loopback import parquet, readme
from tokenblend.sources.readers.streams import zstd
from tokenblend.spec.loading import SHIPPED_BLENDS, load_spec
from tokenblend.tools.verify import verify

hub, s3, only_loopback = loopback_hub.hub, loopback.s3, loopback.only_loopback

NAMES = sorted(file.stem for file in SHIPPED_BLENDS.glob("*.yaml"))


@pytest.fixture
def run(project, hub, s3, monkeypatch):
    """With the overrides that flags give. `hub` and `s3` leave no way to a real host."""
    monkeypatch.chdir(project.root)

    def run(name, tokenizer=GPT2, **overrides):
        project.tokenizers.seed(project.out / "tokenblend-store")
        result = run_steps(name, tokenizer=project.tokenizers.folder(tokenizer), **overrides)
        assert result.status == "complete", [result.error, *(source.error for source in result.sources)]
        assert result.output_dir == str(project.out / name) and not verify(result.output_dir).problems
        return result

    return run


def tags(source, split="train"):
    return {text.split()[0] for text in texts_of(source, split)}


def llmq_tokens(result, name):
    return np.fromfile(Path(result.output_dir, "current/llmq", name), "<i4", 5)[4]


def tokens_of(tag, count):
    """Distinct documents of `count` tokens in all, or a few more."""
    return [f"{tag} {n}" + " a" * 20_000 for n in range(count // 20_000)]


@pytest.mark.parametrize("name", NAMES)
def test_each_is_valid_documented_and_run_below(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert load_spec(name).blend.output_dir == str(tmp_path / "out" / name)
    assert f"`{name}`" in (SHIPPED_BLENDS.parent / "docs/reference.md").read_text()
    assert f"test_{name.replace('-', '_')}" in globals()


def test_quickstart(run):
    assert [source.cap for source in run("quickstart", target_tokens="10k").sources] == [5500, 3500, 1000]


def conversations(tag):
    call = {"id": "1", "type": "function", "function": {"name": "search", "arguments": '{"query": "rivers"}'}}
    tools = [{"type": "function", "function": {"name": "search", "description": "Looks it up."}}]
    answer = {"role": "assistant", "content": "done", "reasoning_content": "hm", "tool_calls": [call]}
    return [
        {"uuid": text[:12], "messages": [{"role": "user", "content": text}, answer], "tools": tools}
        for text in texts(40, f"[{tag}]")
    ]


def test_nemotron_distill(run, hub):
    parts = {f"Nemotron-SFT-{part}": part for part in ("Code", "General", "MATH")}
    hub.commit(
        "nvidia/Nemotron-Pretraining-SFT-v1",
        {"README.md": readme({name: {"train": f"{name}/*.parquet"} for name in parts})}
        | {f"{name}/part_000000.parquet": parquet(texts(80, f"[{part}]")) for name, part in parts.items()},
    )
    for repo, splits, extension, write in [
        ("Math-v2", ("high_part00", "high_part01", "low"), "jsonl", jsonl),
        ("Post-Training-Dataset-v1", ("chat", "code", "stem"), "parquet", parquet),
    ]:
        card = readme({"default": {split: f"data/{split}.*" for split in splits}})
        files = {f"data/{split}.{extension}": write(conversations(split)) for split in splits}
        hub.commit(f"nvidia/Nemotron-{repo}", {"README.md": card, **files})
    programming = [f"competitive_programming_{part}" for part in ("python_00", "python_01", "cpp_00")]
    for repo, names in {
        "SFT-Math-v3": ["train"],
        "SFT-Competitive-Programming-v2": programming,
        "Science-v1": ["MCQ", "RQA"],
        "SFT-Instruction-Following-Chat-v2": ["reasoning_on", "reasoning_off"],
        "Agentic-v1": ["tool_calling", "interactive_agent"],
    }.items():
        hub.commit(f"nvidia/Nemotron-{repo}", {f"data/{name}.jsonl": jsonl(conversations(name)) for name in names})
    # The stand-in's template writes no tool calls.
    sources = run("nemotron-distill", SMOL, target_tokens=10_000, unrendered="keep").sources
    assert [source.cap // 100 for source in sources] == [5, 20, 5, 10, 17, 15, 5, 8, 3, 2, 3, 2, 5]
    expected = ["Code", "General", "MATH", "high_part00", "train", *programming[::2], "stem", "MCQ", "RQA"]
    for number, tag in enumerate([*expected, "reasoning_on", "reasoning_off", "tool_calling"]):
        documents = texts_of(sources[number], name=SMOL)
        assert documents and all(f"[{tag}]" in text and ("<think>" in text) == (number > 2) for text in documents)


@pytest.mark.slow
def test_nemotron_cc(run, hub, s3):
    def stand_in(tag):
        return tokens_of(tag, 2_100_000)

    s3.client.create_bucket(Bucket="commoncrawl")
    synthetic = ("distill", "diverse_qa_pairs", "extract_knowledge", "knowledge_list", "wrap_medium")
    partitions = [(quality, "actual", "actual") for quality in ("high", "medium-high", "medium", "medium-low", "low")]
    partitions += [*(("high", "synthetic", kind) for kind in synthetic), ("low", "synthetic", "wrap_medium")]
    for quality, kind, kind2 in partitions:
        documents = stand_in(f"{quality}/{kind}")[: 25 if (quality, kind) == ("high", "synthetic") else None]
        rows = ({"text": f"{text} {kind2}", "url": "", "warc_record_id": ""} for text in documents)
        folder = f"s3://commoncrawl/contrib/Nemotron/Nemotron-CC/data-jsonl/quality={quality}/kind={kind}/kind2={kind2}"
        s3.put(f"{folder}/CC-MAIN-2013-20-part-00000.jsonl.zstd", zstd.compress(jsonl(rows)))
    code = parquet([{"id": "0", "max_stars_count": 1, "content": text} for text in stand_in("code")])
    hub.commit("bigcode/starcoderdata", {"README.md": b"", "python/train-00000-of-00059.parquet": code})
    proofs = {"proof-pile-2.py": b""}
    for number, name in enumerate(["algebraic-stack/{}/c0000", "arxiv/{}/arXiv_000", "open-web-math/{}/shard-0000"]):
        for split, documents in [("train", stand_in("proof")[number::3]), ("test", ["test"])]:
            rows = ({"text": text, "meta": {}} for text in documents)
            proofs[f"{name.format(split)}.jsonl.zst"] = zstd.compress(jsonl(rows))
    hub.commit("EleutherAI/proof-pile-2", proofs)
    expected = {
        "hq_actual": ("high/actual", 0.91351),
        "hq_synth": ("high/synthetic", 2.72),
        "medium_high": ("medium-high/actual", 0.82471),
        "medium": ("medium/actual", 3.38),
        "medium_low": ("medium-low/actual", 1.54),
        "low_actual": ("low/actual", 0.70123),
        "low_synth": ("low/synthetic", 0.62771),
        "starcoderdata": ("code", 0.25),
        "proofpile_2": ("proof", 0.055),
    }
    sources = run("nemotron-cc", target_tokens="500k").sources
    assert [source.name for source in sources] == list(expected)
    for source, (tag, weight) in zip(sources, expected.values(), strict=True):
        assert tags(source) == {tag} and source.weight == pytest.approx(weight / 11.01216)
        assert source.valid_tokens >= 10**6
    assert [source.records for source in sources] == [105, 125, *[105] * 7]


def test_fineweb_edu_shards(run, hub):
    def shard(ids):
        return np.array([20240520, 1, len(ids), *[0] * 253], "<i4").tobytes() + np.array(ids, "<u2").tobytes()

    train, valid = expected_ids(texts(60, "train")), expected_ids(texts(20, "valid"))
    train_ids, valid_ids = ([id for ids in split for id in [EOS, *ids[:-1]]] for split in (train, valid))
    shards = {"val_000000": valid_ids, "train_000001": train_ids[:1001], "train_000002": train_ids[1001:]}
    files = {f"edu_fineweb_{name}.bin": shard(ids) for name, ids in shards.items()}
    hub.commit("karpathy/fineweb-edu-100B-gpt2-token-shards", files)
    [source] = run("fineweb-edu-shards", target_tokens="10k").sources
    assert (ids_of(source), ids_of(source, "valid")) == (train, valid)


def test_tiny_shakespeare(run, hub):
    def table(tag):
        csv.writer(sink := io.StringIO()).writerows([["Text"], *([text] for text in texts(20, tag))])
        return sink.getvalue().encode()

    hub.commit("Trelis/tiny-shakespeare", {"train.csv": table("train"), "test.csv": table("test"), "input.txt": b"all"})
    [source] = (result := run("tiny-shakespeare")).sources
    assert (tags(source), tags(source, "valid"), source.documents) == ({"train"}, {"test"}, 20)
    assert (llmq_tokens(result, "train-000.bin"), llmq_tokens(result, "eval.bin")) == (
        source.tokens,
        source.valid_tokens,
    )


def test_tiny_stories(run, hub):
    splits = {split: f"data/{split}-*" for split in ("train", "validation")}
    files = {f"data/{split}-00000-of-00001.parquet": parquet(texts(20, split)) for split in splits}
    other = {"README.md": readme({"default": splits}), "TinyStories-train.txt": b"the same stories as text"}
    hub.commit("roneneldan/TinyStories", files | other)
    [source] = (result := run("tiny-stories")).sources
    assert (tags(source), tags(source, "valid")) == ({"train"}, {"validation"})
    assert llmq_tokens(result, "train-000.bin") == source.tokens


def test_fineweb(run, hub):
    card = readme({"default": {"train": "data/*/*"}, "sample-10BT": {"train": "sample/10BT/*"}})
    files = {
        "data/CC-MAIN-2013-20/000_00000.parquet": parquet(["whole"]),
        "sample/10BT/000_00000.parquet": parquet([{"text": t, "url": ""} for t in tokens_of("sample", 20_200_000)]),
    }
    hub.commit("HuggingFaceFW/fineweb", {"README.md": card, **files})
    [source] = (result := run("fineweb", target_tokens="100k")).sources
    assert (tags(source), source.documents) == ({"sample"}, 5)
    assert llmq_tokens(result, "eval.bin") == source.valid_tokens >= 10**7


@pytest.mark.slow
def test_climbmix(run, hub):
    configs = {f"cluster_id={n}": {"train": f"cluster_id={n}/*"} for n in range(1, 21)}
    files = {f"{name}/0.parquet": parquet(tokens_of(name, 1_040_000)) for name in configs}
    hub.commit("gvlassis/ClimbMix", {"README.md": readme(configs), **files})
    weights = [86, 121, 145, 386, 189, 1778, 1673, 117, 81, 734, 156, 2568, 90, 28, 23, 728, 702, 227, 116, 51]
    sources = (result := run("climbmix", target_tokens=sum(weights))).sources
    assert [source.cap for source in sources] == weights
    assert [tags(source) for source in sources] == [{name} for name in configs]
    assert llmq_tokens(result, "eval.bin") >= 10**7


def test_gsm8k(run, hub):
    files = {"README.md": readme({c: {s: f"{c}/{s}-*" for s in ("train", "test")} for c in ("main", "socratic")})}
    for config, split, count in [
        ("main", "train", 30),
        ("main", "test", 9),
        *(("socratic", s, 1) for s in ("train", "test")),
    ]:
        rows = [{"question": text, "answer": "6 * 7 = <<6*7=42>>42\n#### 42"} for text in texts(count, split)]
        files[f"{config}/{split}-00000-of-00001.parquet"] = parquet(rows)
    hub.commit("openai/gsm8k", files)
    [source] = (result := run("gsm8k")).sources
    assert all(text.endswith("#### 42") for text in texts_of(source))
    assert (llmq_tokens(result, "train-000.bin"), llmq_tokens(result, "eval.bin")) == (30 * 512 + 1, 9 * 512 + 1)


def test_limo(run, hub):
    rows = [{"question": text, "solution": "Let us see.", "answer": "42"} for text in texts(100)]
    hub.commit("GAIR/LIMO", {"limo.jsonl": jsonl(rows)})
    [source] = (result := run("limo")).sources
    assert all(text.endswith("\nLet us see.") for text in texts_of(source))
    assert (llmq_tokens(result, "train-000.bin"), llmq_tokens(result, "eval.bin")) == (60 * 16383 + 1, 40 * 16383 + 1)
