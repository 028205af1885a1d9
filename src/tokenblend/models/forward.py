"""Runs a model in this process with `transformers`: in batches of like lengths, which shrink if memory runs out."""

import contextlib
import contextvars
import functools
import importlib.util
import logging
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from tokenblend.arrays import bounds_of
from tokenblend.errors import DataError, TokenblendError
from tokenblend.limits import LIMITS
from tokenblend.models.pinned import PinnedModel
from tokenblend.models.weights import pinned_folder
from tokenblend.store.predictions import Predictions

T = TypeVar("T")
Ids = NDArray[np.integer]
_KEPT_LOADED = 4
_SLICES_PER_BATCH = 8
_LENGTH_CLASSES_PER_DOUBLING = 5
"""A batch holds one class, which bounds its padding. No class spans a power of two, since models such as Phi-3 change
their position encoding with the padded length there."""
LESS_MEMORY = "Use several GPUs with `device: spread`, a smaller `dtype`, or a vLLM server with `url`."

_loading = threading.Lock()
_loaded: dict[tuple[str, str], "Loaded"] = {}
_body_output: contextvars.ContextVar[Any] = contextvars.ContextVar("body_output", default=None)


@dataclass
class Loaded:
    name: str
    network: Any
    """The model of `transformers`."""
    turn: contextlib.AbstractContextManager[Any]
    """A Dask worker has several threads. They take turns on a GPU, and each has a core of a CPU."""
    most_tokens: int = sys.maxsize
    """What is left of a batch after memory has run out."""

    @property
    def batch_tokens(self) -> int:
        """With padding. A longer context is a batch by itself."""
        usual = LIMITS.cpu_batch_tokens if self.network.device.type == "cpu" else LIMITS.gpu_batch_tokens
        return min(usual, self.most_tokens)

    def padded(self, contexts: Sequence[Ids], pad_id: int = 0) -> tuple[Any, Any]:
        """Give the ids, padded on the right, and the mask of those that are no padding. Both are on the device."""
        import torch

        lengths = np.array([len(context) for context in contexts])
        is_token = np.arange(lengths.max()) < lengths[:, None]
        ids = np.full(is_token.shape, pad_id, np.int64)
        ids[is_token] = np.concatenate(contexts)
        return torch.from_numpy(ids).to(self.network.device), torch.from_numpy(is_token).to(self.network.device)


def require_torch() -> None:
    if not importlib.util.find_spec("torch"):
        raise DataError("A model needs torch. Install tokenblend with its `teacher` extra, or set `url`.")


def load(model: PinnedModel) -> Loaded:
    """Load a model, or find it in this process. Dask's workers outlive a run, so only the last few are kept."""
    key = (model.key, model.options.device)
    with _loading:
        loaded = _loaded.pop(key, None)
        if len(_loaded) == _KEPT_LOADED:
            del _loaded[next(iter(_loaded))]
        _loaded[key] = loaded or _load(model)
        return _loaded[key]


def _load(model: PinnedModel) -> Loaded:
    require_torch()
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    device, dtype, has_gpu = model.options.device, model.options.dtype, torch.cuda.is_available()
    if device == "auto":
        device = "cuda" if has_gpu else "cpu"
    on_gpu = device not in ("cpu", "mps")
    if on_gpu and not has_gpu:
        raise DataError(f"`device: {device}` needs a GPU, and torch finds none. Remove it to use the CPU.")
    if dtype == "auto":
        dtype = "bfloat16" if on_gpu and torch.cuda.is_bf16_supported(including_emulation=False) else "float32"
    kind = (
        transformers.AutoModelForCausalLM if model.head == "causal" else transformers.AutoModelForSequenceClassification
    )
    with pinned_folder(model) as folder:
        try:
            network, report = kind.from_pretrained(
                folder,
                dtype=getattr(torch, dtype),
                device_map={"cpu": None, "spread": "auto"}.get(device, device),
                use_safetensors=True,
                attn_implementation=None,  # a config may name kernels on the Hub, which are remote code too
                experts_implementation=None,
                trust_remote_code=model.trust_remote_code,
                output_loading_info=True,
            )
        except Exception as error:
            reason = str(error).strip()[:500]
            raise DataError(f"Cannot load {model.name} on {device}: {reason}\n{_fix_for(error)}") from error
    if missing := sorted(report["missing_keys"]):  # `transformers` has filled them with random numbers
        what = "causal language model" if model.head == "causal" else "classifier"
        raise DataError(f"{model.name} is no trained {what}: it has no weights for {missing[0]}. Choose another.")
    loaded = Loaded(model.name, network, contextlib.nullcontext() if device == "cpu" else threading.Lock())
    if model.head == "causal":
        _separate_head(loaded)
    return loaded


def _fix_for(error: Exception) -> str:
    if _is_out_of_memory(error):
        return LESS_MEMORY
    if "trust_remote_code" in str(error):
        return "A model with its own code needs `trust_remote_code: true`."
    return "Check `device`, and that this release of `transformers` loads the model."


def in_batches(
    loaded: Loaded, contexts: Sequence[Ids], run: Callable[[list[Ids]], Sequence[T]]
) -> Iterator[list[tuple[int, T]]]:
    """Call `run` on batches, and yield its answers with their contexts' numbers. The largest batch comes first."""
    import torch

    lengths = np.array([len(context) for context in contexts], np.int64)
    classes = np.ceil(np.log2(lengths) * _LENGTH_CLASSES_PER_DOUBLING)
    waiting = np.argsort(-lengths, kind="stable")
    while len(waiting):
        longest = int(lengths[waiting[0]])
        fitting = waiting[: max(1, loaded.batch_tokens // longest)]
        numbers = fitting[classes[fitting] == classes[fitting[0]]].tolist()
        try:
            with loaded.turn, torch.inference_mode():
                answers = run([contexts[number] for number in numbers])
        except (RuntimeError, MemoryError) as error:
            if not _is_out_of_memory(error):
                raise
            _shrink(loaded, len(numbers), longest)
            continue
        yield list(zip(numbers, answers, strict=True))
        waiting = waiting[len(numbers) :]


def _is_out_of_memory(error: Exception) -> bool:
    """torch has a class for it only on CUDA."""
    return isinstance(error, MemoryError) or any(words in str(error) for words in ("out of memory", "allocate memory"))


def _shrink(loaded: Loaded, contexts: int, longest: int) -> None:
    """Halve the batch. For a single context, that still halves the slices of the output layer."""
    if contexts == 1 and loaded.batch_tokens <= _SLICES_PER_BATCH * 16:
        raise TokenblendError(f"{loaded.name} runs out of memory on one context of {longest:,} tokens. {LESS_MEMORY}")
    loaded.most_tokens = (loaded.batch_tokens if contexts == 1 else contexts * longest) // 2
    logging.getLogger("tokenblend").warning(
        "%s ran out of memory, so its batches now have %d tokens.", loaded.name, loaded.batch_tokens
    )


def predict(model: PinnedModel, contexts: Sequence[Ids], top_k: int) -> Iterator[list[tuple[int, Predictions]]]:
    loaded = load(model)
    known = loaded.network.get_input_embeddings().weight.shape[0]
    # Not refused sooner: some tokenizers, such as Gemma 3's, end in a token that their own model lacks.
    if (highest := max((int(context.max()) for context in contexts), default=0)) >= known:
        raise DataError(
            f"A document has the token id {highest}, and the weights of {model.name} end at {known - 1}. It was added "
            "to the tokenizer alone. Use the tokenizer that the model was trained with."
        )
    return in_batches(loaded, contexts, functools.partial(_predict_batch, loaded, top_k, model.vocabulary_size))


def _predict_batch(loaded: Loaded, top_k: int, vocabulary_size: int | None, contexts: list[Ids]) -> list[Predictions]:
    import torch

    def reduce(logits: Any, true: Any) -> tuple[Any, Any, Any]:
        logprobs = logits.log_softmax(-1, dtype=torch.float32)
        top = logprobs[:, :vocabulary_size].topk(top_k)
        return top.indices.int(), top.values, logprobs.gather(1, true[:, None].to(logprobs.device))[:, 0]

    ids, is_token = loaded.padded(contexts)
    following, rows = ids.roll(-1, 1)[is_token], max(1, loaded.batch_tokens // _SLICES_PER_BATCH)
    parts = list(map(reduce, _logits(loaded.network, ids, is_token, rows), following.split(rows)))
    top_ids, top_logprobs, true_logprobs = (torch.cat(column).cpu().numpy() for column in zip(*parts, strict=True))
    bounds = bounds_of(np.array([len(context) for context in contexts]))
    true_logprobs[bounds[1:] - 1] = 0
    columns = (np.split(column, bounds[1:-1]) for column in (top_ids, top_logprobs, true_logprobs))
    return list(map(Predictions, *columns))


def _logits(network: Any, ids: Any, is_token: Any, rows: int) -> Iterator[Any]:
    """Give the tokens' logits, so many rows at a time: those of a whole batch would take gigabytes.

    The body runs once. It needs no mask, since no token of a causal model sees the padding after it. Then the model's
    own `forward` is called for each slice, with the body only handing that over. So whatever the model does around its
    output layer, such as scaling or capping, is done.
    """
    output = network.get_decoder()(input_ids=ids, use_cache=False)
    states = output.last_hidden_state

    def head(part: Any) -> Any:
        handed_over = _body_output.set(type(output)(last_hidden_state=part[None]))
        try:
            return network(input_ids=ids.new_zeros(1, len(part)), use_cache=False).logits[0]
        finally:
            _body_output.reset(handed_over)

    return map(head, states[is_token.to(states.device)].split(rows))


def _separate_head(loaded: Loaded) -> None:
    """Let `_logits` skip the body, and check that it then gives what the model does, from earlier tokens alone."""
    import torch

    network, body = loaded.network, loaded.network.get_decoder()
    run_body = body.forward
    body.forward = lambda *arguments, **options: _body_output.get() or run_body(*arguments, **options)
    ids, is_token = loaded.padded([np.arange(10, 18)])
    other_ending, _ = loaded.padded([np.r_[10:14, 30:34]])
    with torch.inference_mode():
        whole = network(input_ids=other_ending, use_cache=False).logits[0, :4].float()
        try:
            sliced = next(_logits(network, ids, is_token, 8))[:4].float()
            is_same = torch.allclose(whole, sliced, rtol=0.02, atol=0.1, equal_nan=True)
        except (AttributeError, TypeError):
            is_same = False
    if not is_same:
        raise DataError(
            f"{loaded.name} ({type(network).__name__}) does not run as an ordinary causal language model. If it is "
            "one, serve it with vLLM and set `url`."
        )
