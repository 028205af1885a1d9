"""Tiny random models with real tokenizers, a direct forward pass, and a vLLM server on loopback.

A test module imports the fixtures that it uses.
"""

import contextlib
import functools
import json
import shutil
import threading

import numpy as np
import pytest
from werkzeug import Response

from support import GPT2, SMOL, reference
from support.loopback import Server
from tokenblend.documents.tokenizer.pinning import pin_tokenizer
from tokenblend.fs.folder import Folder
from tokenblend.models.predict import predict
from tokenblend.store.layout import Store

CONTEXT_TOKENS = 2048
_loading = threading.Lock()


def tiny_network(kind="gpt2", vocab_size=50257, seed=0, **settings):
    """Its weights are large, so that a row is far from its neighbours' and from another seed's."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.set_num_threads(1)
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.6}
    sizes |= {"vocab_size": vocab_size, "max_position_embeddings": CONTEXT_TOKENS}
    if kind != "gpt2":
        sizes |= {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 8}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes | settings)).eval()


class Models:
    """Each is made and pinned once a session. The first pinning of a folder takes seconds, so share them."""

    def __init__(self, root, tokenizers):
        self.root, self.tokenizers = root, tokenizers

    def folder(self, tokenizer=GPT2, seed=0):
        """A GPT-2 for GPT-2's tokenizer, or a Llama for SmolLM2's."""
        folder = self.root / f"{tokenizer.rpartition('/')[2]}-{seed}"
        if not folder.exists():
            kind = "llama" if tokenizer == SMOL else "gpt2"
            self.save(tiny_network(kind, len(reference(tokenizer)), seed), folder, tokenizer)
            pin_tokenizer(str(folder), Store(Folder(str(self.tokenizers.store))), False)
        return str(folder)

    def save(self, network, folder, tokenizer=GPT2, **options):
        shutil.copytree(self.tokenizers.folder(tokenizer), folder, dirs_exist_ok=True)
        network.save_pretrained(folder, **options)
        return str(folder)


@functools.cache
def _models(root, tokenizers):
    return Models(root, tokenizers)


@pytest.fixture
def models(tmp_path_factory, tokenizers):
    return _models(tmp_path_factory.getbasetemp() / "models", tokenizers)


@functools.lru_cache(maxsize=8)
def network_of(name):
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def direct_logits(name, ids):
    """The model's own forward pass on one context, as a tensor of [tokens, vocabulary]. Row t is about token t + 1."""
    import torch

    with _loading:  # a server has threads, and `from_pretrained` is not safe in several
        network = network_of(name)
    with torch.no_grad():
        return network(torch.tensor(np.array([ids], np.int64))).logits[0]


def direct_logprobs(name, ids):
    return direct_logits(name, ids).log_softmax(-1).numpy()


def assert_direct(name, context, ids, logprobs, true_logprobs=None, tolerance=0.02):
    """Check rows against a direct pass. Near ties may come in either order, so ids are judged by their log-probs."""
    import torch

    expected, ids = direct_logprobs(name, context), np.asarray(ids, np.int64)
    assert len(ids) == len(context) and (np.diff(np.sort(ids)) > 0).all()
    np.testing.assert_allclose(logprobs, np.take_along_axis(expected, ids, 1), atol=tolerance, rtol=0)
    np.testing.assert_allclose(logprobs, torch.from_numpy(expected).topk(ids.shape[1]).values, atol=tolerance, rtol=0)
    if true_logprobs is not None:
        true = expected[np.arange(len(context) - 1), np.asarray(context[1:], np.int64)]
        np.testing.assert_allclose(true_logprobs[:-1], true, atol=tolerance, rtol=0)


def random_contexts(lengths, vocabulary_size=50257):
    random = np.random.default_rng(0)
    return [random.integers(0, vocabulary_size, length) for length in lengths]


def predictions_of(model, contexts, top_k=8):
    """What a pinned model predicts, in the order of the contexts."""
    numbered = [answer for batch in predict(model, contexts, top_k) for answer in batch]
    assert sorted(number for number, _ in numbered) == list(range(len(contexts)))
    return [rows for _, rows in sorted(numbered)]


class Refused(Exception):
    """Holds a status and a message."""


class Vllm(Server):
    """Answers as vLLM 0.36 does, by its entrypoints/openai/completion/, logprobs.py and sampling_params.py.

    Set `folder` to serve other weights under the same name.
    """

    NAME = "served/teacher"

    def __init__(self, folder, max_logprobs=64, max_model_len=CONTEXT_TOKENS, api_key=None):
        self.folder, self.max_logprobs, self.max_model_len, self.api_key = folder, max_logprobs, max_model_len, api_key
        self.tokenizer = reference(folder)
        self.logprobs_mode = "raw_logprobs"
        self.contexts = []
        """The prompts that came as ids. Those of a probe are text."""
        super().__init__()

    def teacher(self, **keys):
        """The `teacher` of a blend file."""
        return {"model": self.NAME, "url": self.url, **keys}

    def answer(self, request):
        guarded = self.api_key and request.path.startswith("/v1")
        if guarded and request.headers.get("Authorization") != f"Bearer {self.api_key}":
            return _json({"error": "Unauthorized"}, 401)
        if (request.method, request.path) == ("GET", "/v1/models"):
            card = {"id": self.NAME, "root": self.folder, "parent": None, "max_model_len": self.max_model_len}
            return _json({"object": "list", "data": [card]})
        route = self.routes().get(request.path)
        if not route:
            return _json({"detail": "Not Found"}, 404)
        try:
            if request.json["model"] != self.NAME:
                raise Refused(404, f"The model `{request.json['model']}` does not exist.")
            return _json(route(request.json))
        except Refused as refusal:
            status, message = refusal.args
            return _json({"error": {"message": message, "type": "BadRequestError", "code": status}}, status)

    def routes(self):
        return {"/v1/completions": self._complete, "/tokenize": self._tokenize, "/detokenize": self._detokenize}

    def _tokenize(self, body):
        ids = self.tokenizer.encode(body["prompt"], add_special_tokens=body.get("add_special_tokens", True))
        return {"count": len(ids), "max_model_len": self.max_model_len, "tokens": ids, "token_strs": None}

    def _detokenize(self, body):
        return {"prompt": self.tokenizer.decode(body["tokens"])}

    def _complete(self, body):
        for kind, key in (("sample", "logprobs"), ("prompt", "prompt_logprobs")):
            if (body.get(key) or 0) > self.max_logprobs:
                most = f"which is greater than max allowed: {self.max_logprobs}"
                raise Refused(400, f"Requested {kind} logprobs of {body[key]}, {most}")
        is_ids = isinstance(body["prompt"][0], int)
        prompts = [body["prompt"]] if is_ids else list(map(self.tokenizer.encode, body["prompt"]))
        if (longest := max(map(len, prompts))) + body.get("max_tokens", 16) > self.max_model_len:
            limit = f"This model's maximum context length is {self.max_model_len} tokens."
            raise Refused(400, f"{limit} However, your prompt contains {longest} input tokens.")
        self.contexts += prompts if is_ids else []
        return {"choices": [{"index": number, **self._choice(ids, body)} for number, ids in enumerate(prompts)]}

    def _choice(self, ids, body):
        values = direct_logits(self.folder, ids)
        if self.logprobs_mode == "raw_logprobs":
            values = values.log_softmax(-1)
        sampled = int(values[-1].softmax(-1).multinomial(1))
        top = values.topk(max(body.get("prompt_logprobs") or 0, body.get("logprobs") or 0))
        top_ids, top_values = top.indices.tolist(), top.values.tolist()

        def entries(row, token, count):
            """The true token comes first, and is listed once even if it is among the likeliest."""
            return dict([(token, float(values[row, token])), *zip(top_ids[row][:count], top_values[row], strict=False)])

        choice = {"text": self.tokenizer.decode([sampled]), "logprobs": None, "prompt_logprobs": None}
        if body.get("prompt_logprobs") is not None:
            rows = (entries(row, token, body["prompt_logprobs"]) for row, token in enumerate(ids[1:]))
            listed = [{id: {"logprob": value, "rank": None} for id, value in row.items()} for row in rows]
            choice["prompt_logprobs"] = [None, *listed]
        if body.get("logprobs") is not None:
            spell = "token_id:{}".format if body.get("return_tokens_as_token_ids") else self.tokenizer.decode
            last = entries(len(ids) - 1, sampled, body["logprobs"])
            choice["logprobs"] = {"top_logprobs": [{spell(id): value for id, value in last.items()}]}
        return choice


def _json(value, status=200):
    return Response(json.dumps(value), status, mimetype="application/json")


@pytest.fixture
def vllm(models):
    """It serves `models.folder()`, so import that fixture too."""
    with contextlib.closing(Vllm(models.folder())) as server:
        yield server
