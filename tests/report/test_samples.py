"""Decoding for the report and `inspect`."""

import json
import random

import pytest
from tokenizers import Tokenizer

from support import GPT2, reference
from tokenblend.fs.folder import Folder
from tokenblend.report.decoding import load_decoder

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
