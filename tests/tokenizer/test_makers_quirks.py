"""Tokenizers for which `AutoTokenizer` and the chat template alone do not give what the model was trained on."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import TikTokenConverter

from support import SMOL, ids_of, reference, vocabularies
from tokenblend.documents.tokenizer.pinning import load_saved

pytestmark = pytest.mark.slow
TEXTS = ["'The' eBay's pH isn't 12345; see a/b//\nNaOH 'Two' x", "It's 'Only' McDonald's"]
CONVERTERS_RULE = TikTokenConverter().pattern


@pytest.fixture(scope="module")
def mistrals_ids():
    """What Mistral's own library makes of the texts."""
    script = f"""
from mistral_common.tokens.tokenizers.tekken import Tekkenizer
tekken = Tekkenizer.from_file({vocabularies.tekken_file()!r})
print([tekken.encode(text, bos=True, eos=True) for text in {TEXTS!r}])
"""
    environment = os.environ | {"PYTHONPATH": vocabularies.mistral_common()}
    return json.loads(subprocess.check_output([sys.executable, "-c", script], env=environment))


def checkpoint(project, family, rule=None, config=True):
    """A tokenizer in the folder of a Mistral model that `transformers` 4 saved, at which it warns of the rule."""
    folder = Path(shutil.copytree(vocabularies.tokenizer_of(family), project.root / "model"))
    if config:
        (folder / "config.json").write_text(json.dumps({"model_type": "mistral", "transformers_version": "4.50.0"}))
    if rule:
        structure = json.loads((folder / "tokenizer.json").read_bytes())
        structure["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = rule
        (folder / "tokenizer.json").write_text(json.dumps(structure))
    return str(folder)


def ids_by_transformers(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return [[*ids, tokenizer.eos_token_id] for ids in tokenizer(TEXTS, add_special_tokens=False)["input_ids"]]


def prepared(project, tokenizer, **keys):
    return ids_of(project.source(project.write("a.jsonl", TEXTS), tokenizer=tokenizer, **keys))


@pytest.mark.parametrize(
    ("rule", "config"),
    [(CONVERTERS_RULE, False), (CONVERTERS_RULE.replace("{1,3}", ""), True)],
    ids=["unnoticed", "warned of"],
)
def test_tekken_with_a_wrong_split_rule_gets_mistrals_ids_and_is_published_so(project, mistrals_ids, rule, config):
    folder, expected = checkpoint(project, "tekken", rule, config), [ids[1:] for ids in mistrals_ids]
    assert ids_by_transformers(folder) != expected
    assert prepared(project, folder) == expected == ids_by_transformers(project.out / "current/tokenizer")


def test_a_versions_own_tokenizer_is_restored_as_it_was_saved(project):
    """`--locked` makes a version's very bytes again, also those of a release that kept the wrong rule."""
    restored = load_saved(checkpoint(project, "tekken", CONVERTERS_RULE, config=False), False)
    steps = json.loads(restored.contents["backend.json"])["pre_tokenizer"]["pretokenizers"]
    assert steps[0]["pattern"]["Regex"] == CONVERTERS_RULE


def test_another_vocabulary_in_a_mistral_model_keeps_its_rule(project):
    folder = checkpoint(project, "llama4", CONVERTERS_RULE)
    assert prepared(project, folder) == ids_by_transformers(folder)


@pytest.mark.parametrize("is_converted", [True, False])
def test_a_folder_with_tekken_json_loads_beside_mistral_common(project, mistrals_ids, monkeypatch, is_converted):
    folder = Path(checkpoint(project, "tekken"))
    shutil.copy(vocabularies.tekken_file(), folder / "tekken.json")
    for file in () if is_converted else folder.glob("tokenizer*"):
        file.unlink()
    monkeypatch.setenv("PYTHONPATH", vocabularies.mistral_common())
    # The converted one was saved without a BOS.
    assert prepared(project, str(folder)) == [ids[is_converted:] for ids in mistrals_ids]


def test_a_class_that_renders_conversations_in_code_serves_text_and_stated_templates_only(project):
    folder = project.root / "model"
    reference(SMOL).save_pretrained(folder)
    (folder / "tokenization_own.py").write_text(
        "from transformers import PreTrainedTokenizerFast\n\n"
        "class OwnTokenizer(PreTrainedTokenizerFast):\n"
        "    def apply_chat_template(self, conversation, tools=None, **options):\n"
        "        return super().apply_chat_template(conversation, tools=tools, as_typescript=True, **options)\n"
    )
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config |= {
        "tokenizer_class": "OwnTokenizer",
        "auto_map": {"AutoTokenizer": [None, "tokenization_own.OwnTokenizer"]},
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    messages = [{"role": "user", "content": "Hello?"}, {"role": "assistant", "content": "Hello."}]
    chat = {"path": project.write("chat.jsonl", [{"messages": messages}]), "content_field": "messages"}
    keys = {"tokenizer": str(folder), "trust_remote_code": True}
    assert "its own `apply_chat_template`" in project.error(chat, **keys)
    assert prepared(project, **keys) == ids_by_transformers(project.tokenizers.folder(SMOL))
    [ids] = ids_of(project.source(chat | {"chat_template": reference(SMOL).chat_template}, **keys))
    assert reference(SMOL).decode(ids).startswith(reference(SMOL).apply_chat_template(messages, tokenize=False).strip())
