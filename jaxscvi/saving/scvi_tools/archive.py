"""Reading torch's zip of a pickle and raw tensors.

A pickle may name any function. Here each allowed name stands for a class that only keeps its
arguments; arrays are made from those afterwards. No code of NumPy, pandas or torch is handed to it.
"""

import io
import math
import pickle
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

MAX_BYTES = 4 * 2**30


class _Ignored:
    """Stands for what is not read, such as the tables of the history. It is the others' base."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Dict(dict):
    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _List(list):
    def __init__(self, *_: Any) -> None:
        pass


class Softplus(_Ignored):
    """Stands for torch's module and for its function, as a `var_activation`."""

    def __setstate__(self, state: Any) -> None:
        self.beta = state["beta"]


class _Array(_Ignored):
    pass


class _Scalar(_Ignored):
    pass


class _Tensor(_Ignored):
    pass


class _Bytes(_Ignored):
    pass


# Their releases name their classes in many ways. None is imported.
_IGNORED_PACKAGES = ("numpy", "pandas", "pyarrow", "torch")
_ALLOWED: dict[tuple[str, str], Any] = {
    **{("builtins", name): _Ignored for name in ("bytearray", "dict", "set", "slice")},
    ("builtins", "list"): _List,
    ("functools", "partial"): _Ignored,
    ("builtins", "bytes"): _Bytes,
    ("_codecs", "encode"): _Bytes,
    ("collections", "OrderedDict"): _Dict,
    ("collections", "defaultdict"): _Dict,
    ("numpy._core.multiarray", "_reconstruct"): _Array,
    ("numpy._core.multiarray", "scalar"): _Scalar,
    ("torch._utils", "_rebuild_tensor_v2"): _Tensor,
    ("scvi.utils._attrdict", "attrdict"): _Dict,
    ("torch.nn.modules.activation", "Softplus"): Softplus,
    ("torch._C._nn", "softplus"): Softplus(),
    ("torch", "FloatStorage"): "<f4",
    ("torch", "DoubleStorage"): "<f8",
    ("torch", "HalfStorage"): "<f2",
    ("torch", "LongStorage"): "<i8",
}
_RENAMED = {"__builtin__": "builtins", "numpy.core.multiarray": "numpy._core.multiarray"}


class _Refused(Exception):
    pass


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        key = (_RENAMED.get(module, module), name)
        if key not in _ALLOWED and module.split(".")[0] not in _IGNORED_PACKAGES:
            raise _Refused(f"it names {module}.{name}, which is not on the allow-list")
        return _ALLOWED.get(key, _Ignored)

    def persistent_load(self, identity: Any) -> Any:
        return identity


def read(path: Path) -> dict[str, Any]:
    """The contents of a `model.pt`, as plain values and NumPy arrays."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_BYTES:
                raise _Refused(f"it unpacks to more than {MAX_BYTES // 2**30} GiB")
            (main,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            tree = _Unpickler(io.BytesIO(archive.read(main))).load()
            return _Builder(archive, main.removesuffix(".pkl")).build(tree)
    except _Refused as error:
        raise ValueError(f"{path} was not opened: {error}. Nothing in it was run.") from None
    except OSError:
        raise
    except Exception as error:  # A damaged pickle can raise anything.
        raise ValueError(
            f"{path} is damaged, or was not saved by scvi-tools. Copy it again. ({error!r})"
        ) from error


class _Builder:
    def __init__(self, archive: zipfile.ZipFile, folder: str) -> None:
        self.archive, self.folder = archive, folder
        self.built: dict[int, Any] = {}  # A pickle may use one object any number of times.
        self.storages: dict[str, bytes] = {}

    def build(self, item: Any) -> Any:
        if id(item) not in self.built:
            self.built[id(item)] = self._new(item)
        return self.built[id(item)]

    def _new(self, item: Any) -> Any:
        match item:
            case dict():
                return {key: self.build(value) for key, value in item.items()}
            case list() | tuple():
                return [self.build(value) for value in item]
            case _Bytes():
                return item.arguments[0].encode("latin1") if item.arguments else b""
            case _Scalar():
                return self._numbers(*item.arguments)[0].item()
            case _Array():
                _, shape, dtype, fortran, values = item.state
                if isinstance(values, list):
                    return self.build(values)
                return self._numbers(dtype, values).reshape(shape, order="F" if fortran else "C")
            case _Tensor():
                (_, dtype, key, *_), offset, shape, strides = item.arguments[:4]
                if key not in self.storages:
                    self.storages[key] = self.archive.read(f"{self.folder}/{key}")
                values = np.frombuffer(self.storages[key], dtype)
                if math.prod(shape) > len(values):
                    raise ValueError("a tensor is larger than its storage")
                size = values.itemsize
                return np.ndarray(shape, dtype, values, offset * size, [s * size for s in strides])
        return item

    def _numbers(self, dtype: _Ignored, content: Any) -> np.ndarray:
        byte_order = dtype.state[1].replace("|", "")
        return np.frombuffer(self.build(content), byte_order + dtype.arguments[0])
