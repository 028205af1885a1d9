"""Names the engine to the user."""

from tokenblend.documents.tokenizer.engines import EXACT_BY_DEFINITION


def describe_engine(engine: str) -> str:
    return f"{engine}, the slow one (about 1 MB/s a core)" if engine in EXACT_BY_DEFINITION else engine
