"""Loads a tokenizer with `transformers`, describes it, and picks its engine. Runs as a child process."""

import gc
import itertools
import json
import os
import sys
from pathlib import Path
from typing import Any

from tokenblend.documents.tokenizer.comparison import PROBES, added_token_texts
from tokenblend.documents.tokenizer.engines import ENGINES, Engine, Fastokens, Gigatoken, TokenizerFiles, is_untested
from tokenblend.documents.tokenizer.hub_faults import exit_on_fault
from tokenblend.documents.tokenizer.structures import BYTE_LEVEL_SPLITS, SPLIT_RULES, fast_engine_for
from tokenblend.fs.folder import Folder
from tokenblend.hashing import checksum, key_of
from tokenblend.store.layout import MANIFEST
from tokenblend.store.records import write_record
from tokenblend.store.tokenizers import BACKEND, SAVED, Tokenizer

_FIRST_MERGED_ID = 1256  # after 1,000 control tokens and the bytes
_FIRST_MERGED_TOKENS = ["ĠĠ", "Ġt", "er", "in", "ĠĠĠĠ", "Ġa", "en", "on", "es", "Ġs", "Ġd", "ĊĊ", "he", "at"]


def load_with_transformers(name: str, revision: str | None, trust_remote_code: bool, mends: bool = True) -> Any:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    folder, file = os.path.split(name) if os.path.isfile(name) else (name, "tokenizer.json")
    is_configured = any(Path(folder, config).exists() for config in ("tokenizer_config.json", "config.json"))
    if Path(folder, file).is_file() and file != "tekken.json" and (file != "tokenizer.json" or not is_configured):
        loaded = PreTrainedTokenizerFast(tokenizer_file=os.path.join(folder, file))
    else:
        # With mistral-common installed, a tekken.json would give a wrapper of that library, which has no template.
        options = {"revision": revision, "trust_remote_code": trust_remote_code, "mistral_format": False}
        loaded = AutoTokenizer.from_pretrained(folder, **options)
    if mends:
        mend_tekken(loaded)
    return loaded


def _chat_templates(loaded: Any) -> dict[str, str]:
    """Give none if the class has its own `apply_chat_template`: its template alone does not render what is served."""
    from transformers import PreTrainedTokenizerBase

    if not loaded.chat_template or type(loaded).apply_chat_template is not PreTrainedTokenizerBase.apply_chat_template:
        return {}
    return loaded.chat_template if isinstance(loaded.chat_template, dict) else {"default": loaded.chat_template}


def _canonical(structure: dict[str, Any]) -> object:
    """Leave out what cannot change an id, and what `tokenizers` has spelled differently between releases."""
    model: dict[str, Any] = {key: value for key, value in structure["model"].items() if value or type(value) is int}
    model["merges"] = [merge.split(" ") if isinstance(merge, str) else merge for merge in model.get("merges", [])]
    flags = ("id", "content", "single_word", "lstrip", "rstrip", "normalized", "special")
    added = sorted([token[flag] for flag in flags] for token in structure["added_tokens"])
    return [model, added, structure["normalizer"], structure["pre_tokenizer"]]


def _own_frame(loaded: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    bare, framed = (loaded.encode("a b", add_special_tokens=add) for add in (False, True))
    start = next(start for start in range(len(framed)) if framed[start : start + len(bare)] == bare)
    return tuple(framed[:start]), tuple(framed[start + len(bare) :])


def agrees_on_probes(engine: Engine, loaded: Any) -> bool:
    probes = PROBES + [f"a{token}b {token} c" for token in list(loaded.get_added_vocab())[:20]]
    if isinstance(engine, Fastokens | Gigatoken):
        probes += added_token_texts(loaded.get_added_vocab())
    for parse in (True, False):
        ids, offsets = engine.encode(probes, parse)
        expected = loaded(probes, add_special_tokens=False, split_special_tokens=not parse)["input_ids"]
        if [ids[start:end].tolist() for start, end in itertools.pairwise(offsets)] != expected:
            return False
    return True


def _choose_engine(loaded: Any, structure: dict[str, Any] | None, folder: Folder) -> str:
    candidates = filter(None, [fast_engine_for(structure), "tokenizers"]) if structure else []
    for name in candidates:
        # An untested release is judged where it is loaded. If it fails there, the store's chunks are still good.
        probed = "tokenizers" if is_untested(name) else name
        try:
            if agrees_on_probes(ENGINES[probed](TokenizerFiles.at(folder.url)), loaded):
                return name
        except Exception:  # an engine that refuses this tokenizer is simply not the one
            continue
    return "transformers"


def _save(loaded: Any, folder: Folder) -> None:
    loaded.save_pretrained(folder.url)
    config = json.loads(folder.read("tokenizer_config.json"))
    # For some tokenizers with their own code, `transformers` saves one class name where it will only load a pair.
    if isinstance(name := config.get("auto_map", {}).get("AutoTokenizer"), str):
        config["auto_map"]["AutoTokenizer"] = [name, None]
        folder.write("tokenizer_config.json", json.dumps(config, indent=2).encode(), durable=False)


def describe(loaded: Any, folder: Folder) -> Tokenizer:
    structure = None
    if backend := getattr(loaded, "backend_tokenizer", None):
        backend.no_truncation()
        backend.no_padding()
        # The frame around a text is added apart from the engines, so none has to know post-processors.
        structure = json.loads(backend.to_str()) | {"post_processor": None}
        if structure["model"].get("dropout"):
            raise ValueError("it has BPE dropout, so its ids are random. Set `dropout` to null in tokenizer.json")
        folder.write(BACKEND, json.dumps(structure, ensure_ascii=False).encode(), durable=False)
    _save(loaded, folder / SAVED)
    engine = _choose_engine(loaded, structure, folder)
    files = folder.files()
    vocabulary, added = loaded.get_vocab(), loaded.get_added_vocab()
    if len(vocabulary) <= len(added) + 1:
        raise ValueError("it has no vocabulary: the tokenizer's files are missing")
    checksums = {file.name: checksum(folder.read(file.name)) for file in files}
    saved = list(checksums.items()) if engine == "transformers" else None
    prefix_ids, suffix_ids = _own_frame(loaded)
    return Tokenizer(
        key=key_of(saved or (structure and _canonical(structure))),
        vocabulary_key=key_of({token: id for token, id in vocabulary.items() if token not in added}),
        added_tokens=dict(sorted(added.items())),
        highest_id=max(vocabulary.values()),
        prefix_ids=prefix_ids,
        suffix_ids=suffix_ids,
        special_tokens={name: token for name, token in loaded.special_tokens_map.items() if isinstance(token, str)},
        pad_id=loaded.pad_token_id,
        eod_id=loaded.sep_token_id if loaded.eos_token_id is None else loaded.eos_token_id,
        chat_templates=_chat_templates(loaded),
        engine=engine,
        files={file.name: file.size_bytes for file in files},
        checksums=checksums,
    )


def main(name: str, revision: str, trust_remote_code: str, mends: str, scratch: str) -> int:
    gc.disable()  # a short life, most of it imports
    if trust_remote_code != "1":
        sys.modules["torch"] = None  # type: ignore[assignment]  # or `transformers` imports it: seconds, for nothing
    if not os.path.isabs(name):
        exit_on_fault(scratch)
    try:
        loaded = load_with_transformers(name, revision or None, trust_remote_code == "1", mends == "1")
        write_record(Folder(scratch), MANIFEST, describe(loaded, Folder(scratch)))
    except Exception as error:
        Path(scratch, "error").write_text(str(error) or type(error).__name__)
        return 1 if isinstance(error, OSError) and error.errno else 2
    return 0


def mend_tekken(loaded: Any) -> None:
    """Give a tokenizer with Tekken's vocabulary the ids that Mistral's own library gives. Leave any other alone.

    `fix_mistral_regex` goes by config.json and the Hub's tags, so it misses copies, and breaks other vocabularies.
    """
    from tokenizers import Regex, pre_tokenizers

    backend = getattr(loaded, "backend_tokenizer", None)
    ids = range(_FIRST_MERGED_ID, _FIRST_MERGED_ID + len(_FIRST_MERGED_TOKENS))
    if backend is None or list(map(backend.id_to_token, ids)) != _FIRST_MERGED_TOKENS:
        return
    steps = (json.loads(backend.to_str())["pre_tokenizer"] or {}).get("pretokenizers", [])
    # Llama 3's rule was the converter's default. Another may be meant, unless `transformers` doubts it too.
    is_doubted = getattr(backend, "fix_mistral_regex", None) is False
    if steps[:-1] == BYTE_LEVEL_SPLITS["llama3"] or (is_doubted and len(steps) == 2 and steps[0]["type"] == "Split"):
        backend.pre_tokenizer[0] = pre_tokenizers.Split(Regex(SPLIT_RULES["tekken"][0]), "isolated")
    if loaded.eos_token is None and backend.token_to_id("</s>") is not None:  # a tekken.json alone names neither
        loaded.bos_token, loaded.eos_token = "<s>", "</s>"
        loaded.add_bos_token = True


if __name__ == "__main__":
    os._exit(main(*sys.argv[1:]))
