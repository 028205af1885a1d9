"""Other ways to do the job, each a whole process with two workers: baselines.py METHOD TOKENIZER INPUT PREFIX"""

import json
import multiprocessing
import os
import runpy
import sys
import types
import typing

WORKERS = 2
RANGE_BYTES = 8 << 20
_state = {}


def _load_transformers(name):
    from transformers import AutoTokenizer

    _state["tokenizer"] = AutoTokenizer.from_pretrained(name)


def _encode_text(line):
    tokenizer = _state["tokenizer"]
    return [*tokenizer(json.loads(line)["text"], verbose=False)["input_ids"], tokenizer.eos_token_id]


def _encode_chat(line):
    return _state["tokenizer"].apply_chat_template(json.loads(line)["messages"], return_dict=False)


def _id_type_and_end_id(tokenizer):
    """Read them from the model's config, which needs no `transformers`. The type follows Megatron's rule."""
    import numpy as np
    from huggingface_hub import hf_hub_download

    with open(hf_hub_download(tokenizer, "config.json")) as file:
        config = json.load(file)
    return np.uint16 if config["vocab_size"] < 65_500 else np.int32, config["eos_token_id"]


def _builder(tokenizer, prefix):
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    return IndexedDatasetBuilder(f"{prefix}.bin", dtype=_id_type_and_end_id(tokenizer)[0])


def _row_by_row(encode, tokenizer, path, prefix):
    builder = _builder(tokenizer, prefix)
    with multiprocessing.Pool(WORKERS, _load_transformers, (tokenizer,)) as pool, open(path, "rb") as lines:
        for ids in pool.imap(encode, lines, 32):
            builder.add_document(ids, [len(ids)])
    builder.finalize(f"{prefix}.idx")


def pool(tokenizer, path, prefix):
    """The method of Megatron's preprocess_data.py."""
    _row_by_row(_encode_text, tokenizer, path, prefix)


def chat_pool(tokenizer, path, prefix):
    _row_by_row(_encode_chat, tokenizer, path, prefix)


def peer(tokenizer, path, prefix):
    """The method of Megatron's preprocess_data_fast.py: gigatoken over the whole file, then one bulk write."""
    os.environ["RAYON_NUM_THREADS"] = str(WORKERS)
    import awkward
    import gigatoken
    import numpy as np

    builder = _builder(tokenizer, prefix)
    _load_transformers(tokenizer)
    documents = gigatoken.Tokenizer(_state["tokenizer"]).encode_files(
        gigatoken.JsonlFileSource([path], field="text"), parallel=True
    )
    lengths = awkward.to_numpy(awkward.num(documents))
    ids = awkward.to_numpy(awkward.flatten(documents)).astype(builder.dtype)
    builder.data_file.write(np.insert(ids, np.cumsum(lengths), _state["tokenizer"].eos_token_id).data)
    builder.sequence_lengths = (lengths + 1).tolist()
    builder.document_indices = list(range(len(lengths) + 1))
    builder.finalize(f"{prefix}.idx")


def megatron(tokenizer, path, prefix, checkout):
    """That script itself, from a checkout of Megatron-LM."""
    from typing_extensions import override

    os.environ["RAYON_NUM_THREADS"] = str(WORKERS)
    typing.override = override  # it is written for Python 3.12
    sys.modules["megatron"] = types.ModuleType("megatron")  # or the installed megatron-core would come first
    sys.modules["megatron"].__path__ = [f"{checkout}/megatron"]
    sys.argv[1:] = ["--input", path, "--output-prefix", prefix, "--append-eod", "--use-gigatoken"]
    sys.argv += ["--tokenizer-type", "HuggingFaceTokenizer", "--tokenizer-model", tokenizer]
    runpy.run_path(f"{checkout}/tools/preprocess_data_fast.py", run_name="__main__")
    for suffix in (".bin", ".idx"):
        os.rename(f"{prefix}_text_document{suffix}", prefix + suffix)


def _bare_worker(tokenizer_json, id_type, end_id, path, prefix, worker):
    import fastokens
    import msgspec
    import numpy as np

    decoder = msgspec.json.Decoder(msgspec.defstruct("Row", [("text", str)]))
    tokenizer = fastokens.Tokenizer.from_file(tokenizer_json)
    with open(path, "rb") as file, open(f"{prefix}-{worker}.bin", "wb") as out:
        for start in range(worker * RANGE_BYTES, os.path.getsize(path), WORKERS * RANGE_BYTES):
            file.seek(max(start - 1, 0))
            if start:
                file.readline()
            data = file.read(start + RANGE_BYTES - file.tell())
            data += b"" if data.endswith(b"\n") else file.readline()
            ids, offsets = tokenizer.encode_batch_flat([row.text for row in decoder.decode_lines(data)])
            ends = np.frombuffer(offsets, np.int64)[1:]
            out.write(np.insert(np.frombuffer(ids, np.uint32).astype(id_type), ends, end_id).data)


def bare(tokenizer, path, prefix):
    """The least that can be done: ids in no useful order, with no index, store or orchestrator."""
    os.environ |= {"RAYON_NUM_THREADS": "1", "FASTOKENS_BPE_THREADS": "1"}
    from huggingface_hub import hf_hub_download

    shared = (hf_hub_download(tokenizer, "tokenizer.json"), *_id_type_and_end_id(tokenizer), path, prefix)
    with multiprocessing.Pool(WORKERS) as workers:
        workers.starmap(_bare_worker, [(*shared, worker) for worker in range(WORKERS)])


if __name__ == "__main__":
    {method.__name__: method for method in (pool, chat_pool, peer, megatron, bare)}[sys.argv[1]](*sys.argv[2:])
