"""Readers written from each trainer's rules, sharing no code with tokenblend."""

import struct
import subprocess

import numpy as np
import pyarrow.parquet as pq


def llmc_tokens(path):
    data = path.read_bytes()
    magic, version, count = struct.unpack_from("<3i", data)
    dtype = {(20240520, 1): np.uint16, (20240801, 7): np.uint32}[magic, version]
    assert len(data) == 1024 + count * np.dtype(dtype).itemsize
    return np.frombuffer(data, dtype, offset=1024).tolist()


def llmq_file(path):
    """The tokens, the mask bits or None, and the vocabulary size."""
    data = path.read_bytes()
    magic, version, width, count, vocabulary, masked = struct.unpack_from("<8s5i", data)
    assert (magic, version, width, len(data)) == (b"BIN.TOK\n", 2, 4, 1024 + 4 * count + masked * -(-count // 8))
    bits = [data[1024 + 4 * count + i // 8] >> (i % 8) & 1 for i in range(count)] if masked == 1 else None
    return np.frombuffer(data, np.int32, count, 1024).tolist(), bits, vocabulary


def llmq_chunks(path, length):
    """Inputs and targets, as the loader serves them."""
    tokens, bits, _ = llmq_file(path)
    for start in range(0, (len(tokens) - 1) // length * length, length):
        targets = [tokens[i + 1] if not bits or bits[i] else -100 for i in range(start, start + length)]
        yield tokens[start : start + length], targets


def hf_documents(dataset):
    """Each document of a split that `datasets` has loaded: its source, ids and labels."""
    for row in dataset:
        assert row["attention_mask"] == [1] * len(row["input_ids"])
        lengths = row.get("seq_lengths", [len(row["input_ids"])])
        assert sum(lengths) == len(row["input_ids"]) == len(row["labels"])
        sources, ends = row["source"] if "seq_lengths" in row else [row["source"]], np.cumsum(lengths)
        for source, start, end in zip(sources, ends - lengths, ends, strict=True):
            yield source, row["input_ids"][start:end], row["labels"][start:end]


def bridge_packs(path):
    """For each pack and example: its ids, and the labels that count."""
    for row in pq.read_table(path).to_pylist():
        ids, mask, starts = row["input_ids"], row["loss_mask"], row["seq_start_id"]
        assert starts[0] == 0 and len(ids) == len(mask)
        bounds = zip(starts, [*starts[1:], len(ids)], strict=True)
        yield [(ids[a:b], [ids[i + 1] for i in range(a, b - 1) if mask[i]]) for a, b in bounds]


def shell_words(arguments):
    """What a shell in the current folder makes of the last of some printed lines."""
    command = rf"printf '%s\0' {arguments.splitlines()[-1]}"
    return subprocess.run(["sh", "-c", command], capture_output=True, text=True, check=True).stdout.split("\0")[:-1]
