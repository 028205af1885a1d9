"""A model's predictions in this process, against its own forward pass on each context alone."""

import json

import numpy as np
import pytest

from support.models import assert_direct, direct_logprobs, predictions_of, random_contexts, tiny_network
from tokenblend.errors import DataError, TokenblendError
from tokenblend.limits import LIMITS
from tokenblend.models import forward
from tokenblend.models.pinned import PinnedModel
from tokenblend.models.weights import folder_stamp
from tokenblend.spec.models import ModelOptions

VOCABULARY = 300
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0] * 4,
    "long_factor": [9.0] * 4,
    "original_max_position_embeddings": 32,
}


def saved(network, folder, vocabulary_size=None, **options):
    """Skips `pin_model`, whose tokenizer takes seconds and plays no part here."""
    network.save_pretrained(folder)
    return pinned(folder, vocabulary_size, **options)


def pinned(folder, vocabulary_size=None, **options):
    folder = str(folder)
    known = {"key": folder, "stamp": folder_stamp(folder), "vocabulary_size": vocabulary_size}
    return PinnedModel(name=folder, options=ModelOptions(**options), head="causal", **known)


def check(model, contexts, top_k=8):
    for context, rows in zip(contexts, predictions_of(model, contexts, top_k), strict=True):
        assert_direct(model.name, context, *rows, tolerance=1e-3)


def watch(module, see):
    module.register_forward_pre_hook(lambda _, inputs: see(inputs[0].shape))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gpt2", {}),
        ("gemma2", {"final_logit_softcapping": 2.0}),
        ("cohere", {"logit_scale": 0.3}),
        ("granite", {"logits_scaling": 4.0}),
        ("opt", {"word_embed_proj_dim": 8, "ffn_dim": 32, "init_std": 0.6}),
        ("mixtral", {"num_local_experts": 3}),
        ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 32, "pad_token_id": 0}),
    ],
)
def test_rows_are_those_of_the_models_own_pass_whatever_it_does_to_logits(tmp_path, monkeypatch, kind, settings):
    monkeypatch.setattr(LIMITS, "cpu_batch_tokens", 128)
    model = saved(tiny_network(kind, VOCABULARY, **settings), tmp_path)
    check(model, random_contexts([1, 2, 30, 31, 32, 33, 35, 150], VOCABULARY))


def test_batches_and_slices_are_bounded_and_hardly_padded(tmp_path, monkeypatch):
    monkeypatch.setattr(LIMITS, "cpu_batch_tokens", 256)
    model, batches, slices = saved(tiny_network("llama", VOCABULARY), tmp_path), [], []
    network = forward.load(model).network
    watch(network.get_input_embeddings(), batches.append)
    watch(network.get_output_embeddings(), slices.append)
    lengths = [*range(1, 70), 400]
    check(model, random_contexts(lengths, VOCABULARY), top_k=0)
    assert batches[0] == (1, 400) and max(rows * width for rows, width in batches[1:]) <= 256
    assert len(batches) < len(lengths) / 2 and sum(rows * width for rows, width in batches) < 1.1 * sum(lengths)
    assert max(shape[1] for shape in slices) == 32 and sum(shape[1] for shape in slices) == sum(lengths)


def test_a_batch_shrinks_until_it_fits_in_memory(tmp_path, caplog):
    import torch

    model, room = saved(tiny_network("llama", VOCABULARY), tmp_path), {"batch": 100, "slice": 20}

    def allocate(what, shape):
        if shape[0] * shape[1] > room[what]:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    network = forward.load(model).network
    watch(network.get_input_embeddings(), lambda shape: allocate("batch", shape))
    watch(network.get_output_embeddings(), lambda shape: allocate("slice", shape))
    check(model, random_contexts([90] + [40] * 10, VOCABULARY))
    assert "ran out of memory" in caplog.text
    caplog.clear()
    check(model, random_contexts([40] * 10, VOCABULARY))
    assert not caplog.text
    with pytest.raises(TokenblendError, match=r"one context of 101 tokens.*device: spread"):
        predictions_of(model, random_contexts([101], VOCABULARY))


def test_ids_that_the_student_lacks_are_not_kept_but_have_their_mass(tmp_path):
    network, (context,) = tiny_network("llama", VOCABULARY), random_contexts([40], 200)
    (rows,) = predictions_of(saved(network, tmp_path, vocabulary_size=200), [context])
    expected = direct_logprobs(str(tmp_path), context)
    assert expected.argmax(axis=1).max() >= 200
    assert (rows.ids == np.argsort(-expected[:, :200])[:, :8]).all()
    np.testing.assert_allclose(rows.logprobs, np.take_along_axis(expected, rows.ids, 1), atol=1e-3)


def test_bfloat16_is_used_when_asked_for(tmp_path):
    network, contexts = tiny_network("llama", VOCABULARY, initializer_range=0.2), random_contexts([20], VOCABULARY)
    (rough,) = predictions_of(saved(network, tmp_path, dtype="bfloat16"), contexts)
    assert_direct(str(tmp_path), contexts[0], *rough, tolerance=0.1)
    with pytest.raises(AssertionError):
        assert_direct(str(tmp_path), contexts[0], *rough, tolerance=1e-3)


def test_what_would_give_wrong_rows_is_refused(tmp_path):
    def refusal(model, highest_id=VOCABULARY - 1):
        with pytest.raises(DataError) as raised:
            predictions_of(model, [np.array([1, highest_id, 2])])
        return str(raised.value)

    network = tiny_network("llama", VOCABULARY)
    assert "token id 300" in refusal(saved(network, tmp_path / "short"), VOCABULARY)
    assert "no weights for lm_head" in refusal(saved(network.model, tmp_path / "body"))
    assert "needs a GPU" in refusal(saved(network, tmp_path / "gpu", device="cuda:7"))
    bidirectional = tiny_network("bert", VOCABULARY)
    assert "ordinary causal language model" in refusal(saved(bidirectional, tmp_path / "bert"))
    network.lm_head.weight.data[5] = float("nan")
    assert "not finite" in refusal(saved(network, tmp_path / "nan"))


def test_a_models_own_code_runs_only_when_trusted(tmp_path):
    folder, ran = tmp_path / "model", tmp_path / "ran"
    tiny_network("llama", VOCABULARY).save_pretrained(folder)
    (folder / "own.py").write_text(f"open({str(ran)!r}, 'w')")
    config = json.loads((folder / "config.json").read_text())
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (folder / "config.json").write_text(json.dumps(config | own))
    with pytest.raises(DataError, match="trust_remote_code: true"):
        forward.load(pinned(folder))
    assert not ran.exists()
    (folder / "config.json").write_text(json.dumps(config | {"attn_implementation": "someone/kernel"}))
    assert forward.load(pinned(folder)).network.config._attn_implementation == "sdpa"
