"""ModelOpt's blend files run unchanged, and `compat: modelopt` gives its bytes."""

import hashlib
import json
from fractions import Fraction
from pathlib import Path

import pytest

from support import GPT2, SMOL, jsonl, loopback, loopback_hub, run_steps, texts, texts_of
from support.loopback import parquet, readme

hub, only_loopback = loopback_hub.hub, loopback.only_loopback

# SmolLM2's own template would ignore tools and tool calls.
TEMPLATE = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content or '' }}"
    "{% for call in message.tool_calls or [] %}<call>{{ call.function.name }}"
    "{% for name, value in call.function.arguments.items() %} {{ name }}={{ value | tojson }}{% endfor %}</call>"
    "{% endfor %}<|im_end|>\n{% endfor %}"
)
TOOL = {"type": "function", "function": {"name": "weather", "parameters": {"city": {"type": "string"}}}}
CALL = {"type": "function", "function": {"name": "weather", "arguments": '{"city": "Zürich", "days": 2}'}}
STRINGS = [
    "two\nlines\n\nand\r\na tab\t",
    "",
    "  ",
    "spelled <|endoftext|> and </s> and <|im_end|>",
    "ends in the token<|endoftext|>",
    "naïve 中文 🙂",
    *(f"line {n}\nof {n * n}" for n in range(30)),
]
LONG = ["a b " * 130_000, "-" * 64 + (" " + "-" * 64) * 32_000]  # past the limit in tokens, and in characters only
CONVERSATIONS = [
    {"messages": [{"role": "user", "content": "Hi\nthere"}, {"role": "assistant", "content": "Hello."}]},
    {
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Weather?"},
            {"role": "assistant", "content": "", "reasoning_content": "Ask\nthe tool.", "tool_calls": [CALL]},
            {"role": "tool", "content": '{"sky": "clear"}'},
            {"role": "assistant", "content": "Clear.", "reasoning_content": ""},
        ],
        "tools": [TOOL],
    },
    {"messages": [{"role": "user", "content": "Go"}, {"role": "assistant", "content": None, "tool_calls": [CALL]}]},
    {"messages": [{"role": "user", "content": "No answer"}], "tools": []},
]
FILES = {
    "README.md": readme({"plain": {"train": "plain/*"}}),
    "plain/0.parquet": parquet(STRINGS[:10]),
    "plain/1.parquet": parquet(STRINGS[10:]),
    "text.jsonl": jsonl(STRINGS),
    "long.jsonl": jsonl(LONG),
    "code.jsonl": jsonl({"code": text} for text in STRINGS),
    "chat.jsonl": jsonl(CONVERSATIONS),
    "turns.jsonl": jsonl({"turns": row["messages"], "tools": row.get("tools")} for row in CONVERSATIONS),
}
ROBERTA = "FacebookAI/roberta-base"
CASES = {
    "text": (GPT2, {"files": ["text.jsonl"], "content_field": "text"}),
    "split": (GPT2, {"config": "plain", "split": "train", "content_field": "text"}),
    "long": (GPT2, {"files": ["long.jsonl"], "content_field": "text"}),
    "code": (GPT2, {"files": ["code.jsonl"], "content_field": "code"}),
    "text with BOS": (ROBERTA, {"files": ["text.jsonl"], "content_field": "text"}),
    "code with BOS": (ROBERTA, {"files": ["code.jsonl"], "content_field": "code"}),
    "chat": (SMOL, {"files": ["chat.jsonl"], "content_field": "messages"}),
    "chat in another field": (SMOL, {"files": ["turns.jsonl"], "content_field": "turns"}),
}
# SHA-256 of the .bin followed by the .idx that nvidia-modelopt 0.49.0's prepare_megatron_data_blend wrote.
SUMS = {
    "text": "7d6814232a8f2e647e1f4afa2466c1d32193e1e2f5ad7145e6e9798c367c711a",
    "split": "7d6814232a8f2e647e1f4afa2466c1d32193e1e2f5ad7145e6e9798c367c711a",
    "long": "a243920c75c9fe9a2d0576a6ef9b325fb0701b83b3e8d697c264350355ac0d75",
    "code": "968c12929d4830b8723a6bde2ea2d149767ea6bd293997b4b7e965a6bc3ad1b7",
    "text with BOS": "92b2c4d778fd0ecc2b6fcdade9d6e0fec2d75c801a7218d54c800c7571dbff35",
    "code with BOS": "54e590d3ccac0114238cc70c268aed9931aec6d38465739f836d986c5d8c2bbe",
    "chat": "de5e0d3f162901e430a06cd326f7cb13e05c40aea40f053f0175fd0400de7af9",
    "chat in another field": "af35d98bd8b5ae2544250579e6257afeb01d26fdf3ec0760295cf51d273ee1e2",
}


@pytest.fixture(scope="module")
def roberta(tokenizers):
    """Downloaded before `hub` takes the Hub's place."""
    return tokenizers.folder(ROBERTA)


@pytest.mark.parametrize("case", CASES)
def test_compat_modelopt_gives_modelopts_bytes(roberta, project, hub, case):
    hub.commit("org/cases", FILES)
    tokenizer, keys = CASES[case]
    entry = {"hf_dataset": "org/cases", **keys}
    [prefix] = project.source(entry, tokenizer=tokenizer, chat_template=TEMPLATE, compat="modelopt").train
    written = b"".join(Path(prefix + suffix).read_bytes() for suffix in (".bin", ".idx"))
    assert hashlib.sha256(written).hexdigest() == SUMS[case]


BLEND = """\
tokenizer: {tokenizer}
output_dir: {output_dir}
target_tokens: 10_000
sources:
  - hf_dataset: org/pretraining
    config: Code
    split: train
    max_samples: 10_000_000
    content_field: text
    weight: 60
  - hf_dataset: org/pretraining
    split: extra
    max_samples: 5
    content_field: text
    weight: 0.5
  - hf_dataset: org/chat
    files:
      - data/on.jsonl
    content_field: messages
    weight: 20
  - hf_dataset: org/chat
    files:
      - data/on.jsonl
      - data/off.jsonl
    content_field: messages
    weight: 19.5
"""


@pytest.fixture
def modelopt_blend(project, hub):
    card = readme({"Code": {"train": "code/*"}, "General": {"extra": "general/*"}})
    files = {"code/0.parquet": parquet(texts(300, "code")), "general/0.parquet": parquet(texts(20, "general", 3))}
    hub.commit("org/pretraining", {"README.md": card, **files})
    answers = ({"role": "assistant", "content": text, "reasoning_content": "hm"} for text in texts(200))
    rows = [{"messages": [{"role": "user", "content": "Go"}, answer]} for answer in answers]
    hub.commit("org/chat", {"data/on.jsonl": jsonl(rows[:100]), "data/off.jsonl": jsonl(rows[100:])})
    text = BLEND.format(tokenizer=project.tokenizers.folder(SMOL), output_dir=project.out)
    project.tokenizers.seed(project.store)
    return project.write("modelopt.yaml", text.encode())


def test_by_default_newlines_stay_and_reasoning_is_inline(modelopt_blend):
    code, general, chat, _ = run_steps(modelopt_blend).sources
    kept = texts_of(code, name=SMOL)
    assert {*kept} < {*texts(300, "code")} and any("\n" in text for text in kept)
    assert general.cap == 50 <= general.tokens and general.documents < 20
    assert all("<think>\nhm\n</think>\n" in text for text in texts_of(chat, name=SMOL))


@pytest.mark.slow
def test_the_command_takes_modelopts_flag(project, modelopt_blend, prefect_server):
    flags = ("--config", modelopt_blend, "--json", "--workers", 1)
    done = project.cli("run", *flags, env={"PREFECT_API_URL": prefect_server})
    assert done.returncode == 0, done.stderr
    sources = json.loads(done.stdout)["sources"]
    assert [source["cap"] for source in sources] == [6000, 50, 2000, 1950]
    lines = [line.split() for line in (project.out / "data_blend.txt").read_text().splitlines()]
    assert [(Fraction(weight) * 10_000, [prefix]) for weight, prefix in lines] == [
        (source["cap"], source["train"]) for source in sources
    ]
    assert (project.out / "config.yaml").exists()
