"""Joins Megatron datasets, sequence for sequence, in the order given."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from tokenblend.errors import BlendFileError
from tokenblend.fs.checksums import check_files
from tokenblend.fs.folder import Folder
from tokenblend.fs.space import require_room
from tokenblend.store.copies import DATA, is_copy
from tokenblend.store.manifest import open_version, repair_advice
from tokenblend.store.prefixes import Prefix, in_blocks, label_of, write_index
from tokenblend.store.records import Part, read_record
from tokenblend.tools.stored_files import token_files


def _check_if_ours(prefix: Prefix) -> None:
    """Hash a dataset that lies in a store or in a copy. Anyone else's has no checksums."""
    root, is_merged, entry = prefix.folder.url.rpartition("/merged/")
    if not is_merged:
        return
    home = Folder(root.removesuffix(f"/{DATA}"))
    if is_copy(home):
        sums = {
            name.removeprefix(f"merged/{entry}/"): file for name, file in token_files(open_version(home.url)[1]).items()
        }
    else:
        part = read_record(prefix.folder, f"{label_of(prefix.name)}.json", Part)
        # By suffix, since a name of the first release is a link to the file that the record lists.
        sums = {prefix.name + name.removeprefix(part.name): file for name, file in part.files.items()} if part else {}
    names = (f"{prefix.name}.idx", f"{prefix.name}.bin")
    check_files(prefix.folder, {name: sums[name] for name in names if name in sums}, repair_advice(home))


def join_prefixes(inputs: list[str], output: str) -> Prefix:
    parent, _, name = output.rpartition("/")
    folder = Folder(parent)
    if folder.size_bytes(f"{name}.idx") is not None:
        # Megatron caches its sample index by path, and would go on serving the old data.
        raise BlendFileError(f"{output}.idx exists. Choose a new --output: Megatron does not notice a changed dataset.")
    prefixes = [Prefix(prefix) for prefix in inputs]
    for prefix in prefixes:
        _check_if_ours(prefix)
    indexes = [prefix.index for prefix in prefixes]
    for index in indexes:
        for _ in index.offset_blocks():  # reading them checks them
            pass
    dtype = np.result_type(*(index.dtype for index in indexes)).str

    def boundaries() -> Iterator[NDArray[np.int64]]:
        before = 0
        for index in indexes:
            yield index.boundaries(1, index.documents + 1) + before
            before += index.sequences

    lengths = np.concatenate([index.lengths(0, index.sequences).astype(np.int32) for index in indexes])
    size_bytes = int(lengths.sum(dtype=np.int64)) * np.dtype(dtype).itemsize + 12 * len(lengths)
    require_room(folder, "The joined files", size_bytes, "Free space there, or put --output on another disk.")
    # The inner file is published first, and a dataset without its .idx does not load.
    with folder.writing(f"{name}.idx") as index_file, folder.writing(f"{name}.bin") as bin_file:
        write_index(index_file, dtype, in_blocks(lengths), boundaries(), sum(index.documents for index in indexes))
        for prefix in prefixes:
            bin_file.writelines(ids.astype(dtype, copy=False).data for ids in prefix.stretches())
    return Prefix(output)
