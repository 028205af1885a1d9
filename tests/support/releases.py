"""A release of an engine that is wrong on purpose."""

_WRONG_FASTOKENS = """
import numpy as np

class Tokenizer:
    @classmethod
    def from_json_str(cls, _):
        return cls()

    def encode_batch_flat(self, texts, split_special_tokens):
        return np.ones(len(texts), np.uint32).tobytes(), np.arange(len(texts) + 1).tobytes()
"""


def install_wrong_fastokens(folder):
    """A process with `folder` first on its path has fastokens 9.0."""
    (folder / "fastokens-9.0.dist-info").mkdir(parents=True)
    (folder / "fastokens-9.0.dist-info/METADATA").write_text("Name: fastokens\nVersion: 9.0\n")
    (folder / "fastokens.py").write_text(_WRONG_FASTOKENS)
