"""Builds each family's tokenizer on its makers' vocabulary: `python vocabularies.py FAMILY` prints its folder.

A vocabulary comes from the Hub, or is a data file in its makers' wheel, which is downloaded once and unpacked.
Split rules come from `transformers` or the makers' files where those hold them, and never from tokenblend.
"""

import base64
import functools
import hashlib
import json
import subprocess
import sys
import tempfile
import zipfile
from importlib.metadata import version
from pathlib import Path

import filelock
import platformdirs

CACHE = platformdirs.user_cache_path("tokenblend-tests")
ON_THE_HUB = {"gpt2": "openai-community/gpt2", "smollm3": "HuggingFaceTB/SmolLM3-3B", "pythia": "EleutherAI/pythia-70m"}
_DATA_FILES = {
    "dashscope==2.0.2": ["dashscope/resources/qwen.tiktoken"],
    "mistral-common==1.13.1": [
        "mistral_common/data/tekken_240911.json",
        "mistral_common/data/mistral_instruct_tokenizer_240323.model.v3",
    ],
    "llama-models==0.3.0": ["llama_models/llama4/tokenizer.model"],
    "ai2-olmo==0.6.0": ["olmo_data/tokenizers/allenai_dolma2.json"],
}

# As DeepSeek V3's tokenizer.json spells them, with real CR and LF characters.
DEEPSEEK_RULES = [
    "\\p{N}{1,3}",
    "[一-龥\u3040-ゟ゠-ヿ]+",
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
]
# As in Kimi's tokenization_kimi.py.
KIMI_RULE = (
    r"[\p{Han}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# As in llama_models/llama4/tokenizer.py.
O200K_RULE = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def _made_once(name, make):
    """A folder in the cache that `make` fills. Other processes wait, and never see half of it."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(CACHE / f"{name}.lock"):
        if not (CACHE / name).exists():
            with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
                (unfinished := Path(scratch, name)).mkdir()
                make(unfinished)
                unfinished.rename(CACHE / name)
    return CACHE / name


def _data_file(ending):
    [(wheel, path)] = [(wheel, path) for wheel, paths in _DATA_FILES.items() for path in paths if path.endswith(ending)]

    def download(target):
        with tempfile.TemporaryDirectory() as scratch:
            pip = [sys.executable, "-m", "pip", "download", "--quiet", "--disable-pip-version-check"]
            subprocess.run([*pip, "--no-deps", "--only-binary", ":all:", "--dest", scratch, wheel], check=True)
            with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as archive:
                archive.extractall(target, _DATA_FILES[wheel])

    return str(_made_once(wheel, download) / path)


def tekken_file():
    return _data_file("tekken_240911.json")


def mistral_common():
    """A folder for PYTHONPATH with Mistral's library. It caps NumPy and changes what `transformers` loads."""
    packages = ["mistral-common==1.13.1", "pydantic-extra-types", "pycountry", "tiktoken", "pillow"]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-deps", "--target"]
    name = f"mistral-common-{sys.implementation.cache_tag}"
    return str(_made_once(name, lambda target: subprocess.run([*pip, target, *packages], check=True)))


def _converter(file, **options):
    from transformers.convert_slow_tokenizer import TikTokenConverter

    class WithoutTiktoken(TikTokenConverter):
        @staticmethod
        def load_tiktoken_bpe(path):
            lines = map(bytes.split, Path(path).read_bytes().splitlines())
            return {base64.b64decode(token): int(rank) for token, rank in lines}

    return WithoutTiktoken(_data_file(file), **options)


@functools.cache
def _qwen_vocabulary():
    return _converter("qwen.tiktoken").extract_vocab_merges_from_model(_data_file("qwen.tiktoken"))


def _mistral_vocabulary():
    """Read with gigatoken's converter, since that of `transformers` needs sentencepiece and protobuf."""
    from gigatoken._load.sentencepiece import sentencepiece_to_tokenizer_json

    converted = json.loads(sentencepiece_to_tokenizer_json(Path(_data_file(".model.v3")).read_bytes()))
    return converted["model"]["vocab"], list(map(tuple, converted["model"]["merges"])), converted["added_tokens"]


def _wrapped(backend, eos_token):
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=eos_token)


def _add(tokenizer, contents, special=False, normalized=False):
    from tokenizers import AddedToken

    tokenizer.add_tokens([AddedToken(content, special=special, normalized=normalized) for content in contents])
    return tokenizer


def _qwen(class_name):
    import transformers

    vocabulary, merges = _qwen_vocabulary()
    tokenizer = getattr(transformers, class_name)(vocab=dict(vocabulary), merges=merges)
    return _add(_add(tokenizer, ["<|im_start|>", "<|im_end|>"], special=True), ["<tool_call>", "<think>", "</think>"])


def _on_qwens_vocabulary(rules, eos_token, **model_options):
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

    backend = Tokenizer(models.BPE(*_qwen_vocabulary(), **model_options))
    splits = [pre_tokenizers.Split(Regex(rule), "isolated") for rule in rules]
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([*splits, last]), decoders.ByteLevel()
    return _wrapped(backend, eos_token)


def _deepseek():
    from tokenizers import normalizers

    tokenizer = _on_qwens_vocabulary(DEEPSEEK_RULES, "<｜end▁of▁sentence｜>")
    tokenizer.backend_tokenizer.normalizer = normalizers.Sequence([])
    _add(tokenizer, ["<｜begin▁of▁sentence｜>"], special=True)
    _add(tokenizer, ["<｜▁pad▁｜>", "<|EOT|>"], special=True, normalized=True)
    return _add(tokenizer, ["<｜User｜>", "<｜Assistant｜>", "<｜tool▁calls▁begin｜>", "<think>"], normalized=True)


def _kimi():
    return _add(_on_qwens_vocabulary([KIMI_RULE], "[EOS]", ignore_merges=True), ["<|im_user|>"], special=True)


def _llama4():
    special = ["<|begin_of_text|>", "<|end_of_text|>", "<|header_start|>", "<|eot|>"]
    converter = _converter("llama4/tokenizer.model", pattern=O200K_RULE, extra_special_tokens=special)
    return _wrapped(converter.converted(), "<|end_of_text|>")


def _tekken():
    from transformers.integrations.mistral.tokenizer import MistralConverter

    # The file names no special tokens, and the converter would import mistral-common to learn them.
    names = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]"]
    special = [{"rank": rank, "token_str": name, "is_control": True} for rank, name in enumerate(names)]
    tekken = json.loads(Path(tekken_file()).read_bytes()) | {"special_tokens": special}
    with tempfile.TemporaryDirectory() as scratch:
        (file := Path(scratch, "tekken.json")).write_text(json.dumps(tekken))
        return _wrapped(MistralConverter(str(file)).converted(), "</s>")


def _olmo2(strips=False):
    from tokenizers import Tokenizer

    structure = json.loads(Path(_data_file("dolma2.json")).read_bytes())
    for token in structure["added_tokens"]:
        token |= {"lstrip": strips, "rstrip": strips}
    return _wrapped(Tokenizer.from_str(json.dumps(structure)), "<|endoftext|>")


def _mistral():
    from transformers import LlamaTokenizer

    vocabulary, merges, added = _mistral_vocabulary()
    tokenizer = LlamaTokenizer(vocab=vocabulary, merges=merges, add_bos_token=True)
    for special in (True, False):
        _add(tokenizer, [token["content"] for token in added if token["special"] == special], special)
    return tokenizer


def _gemma():
    """Mistral's vocabulary with Gemma's oddities: a token that spans words, no <0x09>, and added runs of whitespace."""
    from transformers import GemmaTokenizer

    vocabulary, merges, _ = _mistral_vocabulary()
    vocabulary.pop("\t", None)
    tokens = ["\t" if token == "<0x09>" else token for token in sorted(vocabulary, key=vocabulary.get)]
    vocabulary = {token: id for id, token in enumerate(dict.fromkeys([*tokens, "▁</", ">▁</"]))}
    tokenizer = GemmaTokenizer(vocab=vocabulary, merges=[(">", "▁</"), *merges], add_bos_token=True)
    _add(tokenizer, ["<start_of_turn>", "<end_of_turn>"], special=True)
    runs = [character * length for character in "\n\t▁" for length in range(1 + (character == "▁"), 32)]
    return _add(tokenizer, [*runs, "<table>", "</td>", "<unused0>"])


_BUILDERS = {
    "qwen2": functools.partial(_qwen, "Qwen2Tokenizer"),
    "qwen3.5": functools.partial(_qwen, "Qwen3_5Tokenizer"),
    "tekken": _tekken,
    "llama4": _llama4,
    "deepseek": _deepseek,
    "olmo2": _olmo2,
    "phi4": functools.partial(_olmo2, strips=True),
    "kimi": _kimi,
    "mistral": _mistral,
    "gemma": _gemma,
}
FAMILIES = [*ON_THE_HUB, *_BUILDERS]
SENTENCEPIECE_FAMILIES = ["mistral", "gemma"]


def tokenizer_of(family):
    """What a blend's `tokenizer` should say: a Hub id, or a folder."""
    if family in ON_THE_HUB:
        return ON_THE_HUB[family]
    recipe = hashlib.sha256(Path(__file__).read_bytes() + version("transformers").encode()).hexdigest()[:12]
    return str(_made_once(f"{family}-{recipe}", lambda target: _BUILDERS[family]().save_pretrained(target)))


if __name__ == "__main__":
    print(*map(tokenizer_of, sys.argv[1:]), sep="\n")
