"""The columns that a partitioned table keeps in the names of its folders, as in lang=en/part-0.parquet."""

from urllib.parse import unquote

from tokenblend.sources.files import InputFile

_NULL = "__HIVE_DEFAULT_PARTITION__"


def partition_fields(file: InputFile) -> dict[str, str | None]:
    path = file.url.partition("?")[0] if file.url.startswith("http") else file.url
    pairs = (folder.split("=", 1) for folder in path.split("/")[:-1] if "=" in folder)
    return {unquote(name): None if value == _NULL else unquote(value) for name, value in pairs}
