"""Our account of Megatron's order, against megatron-core's own."""

from types import SimpleNamespace

import numpy as np
import pytest
from megatron.core.datasets import helpers
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
from megatron.core.datasets.utils import normalize

from tokenblend.errors import BlendFileError
from tokenblend.export.formats.megatron_order import MegatronRun, blend_order, training_samples, training_share
from tokenblend.limits import LIMITS
from tokenblend.store.prefixes import Prefix


@pytest.mark.parametrize(
    "weights",
    [
        [1],
        [1, 1],
        [0.6, 0.3, 0.1],
        [0.1] * 7 + [0.3],
        [5, 3, 2, 1e-3, 2e-4, 7e-5],
        np.random.default_rng(0).lognormal(0, 2, 60).tolist(),
    ],
    ids=len,
)
def test_the_blend_takes_the_prefixes_in_megatrons_order(weights):
    size = 200_000
    prefixes, numbers = np.zeros(size, np.int16), np.zeros(size, np.int64)
    helpers.build_blending_indices(prefixes, numbers, normalize(normalize(weights)), len(weights), size, False)
    for start in (0, 1, 2, 63, 64, 1000, 31_337, size - 300):
        theirs = zip(prefixes[start : start + 300].tolist(), numbers[start : start + 300].tolist(), strict=True)
        assert list(blend_order(weights, range(start, start + 300))) == list(theirs)


def token_id(prefix, document, offset):
    return 1 + prefix * 1_000_000 + document * 1000 + offset


def write_prefixes(folder, sizes):
    """Datasets in which each token says where it is."""
    rng = np.random.default_rng(1)
    for prefix, documents in enumerate(sizes):
        builder = IndexedDatasetBuilder(f"{folder}/{prefix}.bin", np.int32)
        for document, length in enumerate(rng.choice([1, 2, 7, 16, 17, 40], documents).tolist()):
            builder.add_document([token_id(prefix, document, offset) for offset in range(length)], [length])
        builder.finalize(f"{folder}/{prefix}.idx")
    return [f"{folder}/{prefix}" for prefix in range(len(sizes))]


def served(prefixes, weights, run):
    blend = {"blend": (prefixes, weights), "split": run.split}
    config = GPTDatasetConfig(
        random_seed=run.seed,
        sequence_length=run.seq_length,
        mid_level_dataset_surplus=run.surplus,
        tokenizer=SimpleNamespace(eod=0, vocab_size=2**30, unique_identifiers={}),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
        **(blend if run.split else {"blend_per_split": [(prefixes, weights), None, None]}),
    )
    train = BlendedMegatronDatasetBuilder(GPTDataset, [run.train_samples, 0, 0], lambda: True, config).build()[0]
    samples = (train[number] for number in range(run.train_samples))
    return [[*sample["tokens"].tolist(), int(sample["labels"][-1])] for sample in samples]


@pytest.mark.parametrize("split", [None, "90,10,0", "100,0,0"])
@pytest.mark.parametrize(("sizes", "weights"), [([50], [1.0]), ([300, 45, 20], [0.5, 0.3, 0.2])])
def test_samples_hold_the_tokens_that_megatron_serves(tmp_path, monkeypatch, sizes, weights, split):
    monkeypatch.setattr(LIMITS, "traced_at_once_documents", 32)
    prefixes = write_prefixes(tmp_path, sizes)
    indexes = [Prefix(prefix).index for prefix in prefixes]
    for seed, train_samples in enumerate([10, 37, 60, 75, 88, 121, 400]):  # to 9 epochs, the last one apart or not
        run = MegatronRun(16, train_samples, seed, split, surplus=0.2 if seed % 2 else 0.005)
        ours = [
            [token_id(prefix, document, offset) for document, *ends in excerpts for offset in range(*ends)]
            for prefix, excerpts in training_samples(weights, indexes, run, range(train_samples))
        ]
        assert ours == served(prefixes, weights, run)


@pytest.mark.parametrize("split", ["", "0,1,0", "a,b", "1,1,1,1", "-1,2"])
def test_a_split_that_trains_on_nothing_or_is_no_split_is_refused(split):
    with pytest.raises(BlendFileError, match="such as 99,1,0"):
        training_share(split)
