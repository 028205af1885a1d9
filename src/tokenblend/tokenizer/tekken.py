"""Mends what the conversion of Mistral's Tekken tokenizer for `transformers` has often got wrong."""

import json
from typing import Any

from tokenblend.tokenizer.structures import BYTE_LEVEL_SPLITS, SPLIT_RULES

_FIRST_MERGED_ID = 1256  # after 1,000 control tokens and the bytes
_FIRST_MERGED_TOKENS = ["ĠĠ", "Ġt", "er", "in", "ĠĠĠĠ", "Ġa", "en", "on", "es", "Ġs", "Ġd", "ĊĊ", "he", "at"]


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
