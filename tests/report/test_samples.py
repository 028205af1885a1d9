"""Decoding for the report and `inspect`."""

import json
import random
import re

import numpy as np
import pytest
from tokenizers import Tokenizer

from support import GPT2, reference
from tokenblend.fs.folder import Folder
from tokenblend.report.decoding import decode_document, decode_ends, excerpt, load_decoder
from tokenblend.store.prefixes import Document

_OTHERS = ["EleutherAI/pythia-70m", "google-t5/t5-small", "google-bert/bert-base-uncased"]


@pytest.mark.parametrize("name", [GPT2, *(pytest.param(name, marks=pytest.mark.slow) for name in _OTHERS)])
@pytest.mark.parametrize("has_decoder", [True, False])
def test_ids_decode_as_the_tokenizer_decodes_them(tmp_path, name, has_decoder):
    structure = json.loads(reference(name).backend_tokenizer.to_str()) | ({} if has_decoder else {"decoder": None})
    (tmp_path / "tokenizer.json").write_text(json.dumps(structure))
    tokenizer, decode = Tokenizer.from_file(str(tmp_path / "tokenizer.json")), load_decoder(Folder(str(tmp_path)))
    size = tokenizer.get_vocab_size()
    for ids in (tokenizer.encode("It's naïve:\n    中文 .").ids, random.Random(0).choices(range(size), k=500), []):
        ids += [*tokenizer.get_added_tokens_decoder(), size + 5]
        assert decode(ids) == tokenizer.decode(ids, skip_special_tokens=False)


CHARACTERS = ["👨\u200d👩\u200d👧\u200d👦", "🇩🇪", "中", "e\u0301", "بِ", "!"] * 3
STARTS = ["".join(CHARACTERS[:count]) for count in range(len(CHARACTERS) + 1)]


@pytest.mark.parametrize("prompt_tokens", [1, 120, 121, 159, 160, 161, 5000])
def test_a_sample_shows_trained_text_after_a_prompt_of_any_length(prompt_tokens):
    tokenizer = reference()
    ids = tokenizer.encode("First" + " ask" * (prompt_tokens - 1) + " answer" * 300)
    mask = (np.arange(len(ids)) >= prompt_tokens).astype(np.uint8)
    prompt, answer = decode_document(Document(np.array(ids), mask), tokenizer.decode, 160).stretches
    assert prompt.text.startswith("First") and not prompt.trained
    assert answer.trained and answer.text.startswith(" answer" * 40)
    left_out = re.search(r"\[… ([\d,]+) tokens …\]", prompt.text)
    assert 1 + prompt.text.count("ask") + int(left_out[1].replace(",", "") if left_out else 0) == prompt_tokens


def test_every_cut_falls_between_whole_characters():
    whole, decode = STARTS[-1], reference().decode
    ids = np.array(reference().encode(whole))
    for tokens in range(1, len(ids)):
        assert "".join(one.text for one in decode_document(Document(ids), decode, tokens).stretches) in STARTS
        mask = (np.arange(len(ids)) >= tokens).astype(np.uint8)
        stretches = decode_document(Document(ids, mask), decode, len(ids)).stretches
        assert stretches[0].text in STARTS and "".join(one.text for one in stretches) == whole
        head, tail = decode_ends([ids[:tokens].tolist(), ids[tokens:].tolist()], decode).split(" … ")
        assert head in STARTS and "\ufffd" not in tail
    for chars in range(1, len(whole)):
        assert excerpt(whole[:chars], chars)[:-1] in STARTS
    assert excerpt(whole, 1000) == whole
