"""A causal model's predictions, wherever it runs. Call it inside a job of `Context.workers_for`."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from tokenblend.errors import DataError
from tokenblend.models import forward, server
from tokenblend.models.pinned import PinnedModel
from tokenblend.store.predictions import Predictions


def predict(
    model: PinnedModel, contexts: Sequence[NDArray[np.integer]], top_k: int
) -> Iterator[list[tuple[int, Predictions]]]:
    """Yield each batch as it is done, in any order: its contexts' numbers, with their predictions.

    No context may be empty. A `top_k` of 0 gives only the true tokens' log-probs. That of a last row is 0.
    """
    for batch in (server if model.options.url else forward).predict(model, contexts, top_k):
        if not all(np.isfinite(rows.logprobs).all() and np.isfinite(rows.true_logprobs).all() for _, rows in batch):
            raise DataError(
                f"{model.name} gives log-probs that are not finite. In float16 that is an overflow: run it in "
                "bfloat16 or float32. Otherwise its weights are damaged."
            )
        yield batch
