"""Writes what `torch.save` would for a dictionary of tensors, without importing torch.

That is a zip file with a pickle, and each tensor's bytes beside it. `pickle` can only name what it can import, so the
few opcodes are written here.
"""

import io
import pickle
import struct
import zipfile
from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import NDArray


def _number(value: int) -> bytes:
    return pickle.LONG1 + b"\x08" + struct.pack("<q", value)


def _text(value: str) -> bytes:
    return pickle.BINUNICODE + struct.pack("<I", len(value.encode())) + value.encode()


def _named(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _tuple(items: Iterable[bytes]) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE


def _tensor(name: str, array: NDArray[np.generic]) -> bytes:
    storage = [_text("storage"), _named("torch.storage", "UntypedStorage"), _text(name), _text("cpu")]
    arguments = [
        _tuple([*storage, _number(array.nbytes)]) + pickle.BINPERSID,
        _number(0),  # the offset
        _tuple(map(_number, array.shape)),
        _tuple(_number(stride // array.itemsize) for stride in array.strides),
        pickle.NEWFALSE,  # requires_grad
        _named("collections", "OrderedDict") + _tuple([]) + pickle.REDUCE,  # its hooks
        _named("torch", array.dtype.name),
    ]
    return _named("torch._utils", "_rebuild_tensor_v3") + _tuple(arguments) + pickle.REDUCE


def saved(tensors: Mapping[str, NDArray[np.generic]], numbers: Mapping[str, int]) -> bytes:
    """Give the bytes of one dictionary with both, which `torch.load` reads with `weights_only`."""
    arrays = {name: np.ascontiguousarray(array, array.dtype.newbyteorder("<")) for name, array in tensors.items()}
    items = [_text(name) + _tensor(name, array) for name, array in arrays.items()]
    items += [_text(name) + _number(number) for name, number in numbers.items()]
    pickled = [pickle.PROTO, b"\x02", pickle.EMPTY_DICT, pickle.MARK, *items, pickle.SETITEMS, pickle.STOP]
    members = {"data.pkl": b"".join(pickled), "byteorder": b"little", "version": b"3\n"}
    members |= {f"data/{name}": array.tobytes() for name, array in arrays.items()}
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), data)
    return file.getvalue()
