"""What ``op=`` may be: a name, another library's word for that name, or a function."""

import operator
import sys
from collections.abc import Callable, Iterable
from typing import Any, Literal, Protocol

import numpy as np

from rolemaker.collectives import buffers
from rolemaker.errors import ConfigError


class TorchOp(Protocol):
    """Enough to tell a constant of torch's ``ReduceOp`` without importing it."""

    @property
    def name(self) -> str: ...


ReduceOp = Literal["sum", "prod", "min", "max", "mean", "avg", "any", "all"]
LocatedOp = Literal["minloc", "maxloc"]
Function = Callable[[Any, Any], Any]  # as ufuncs and MPI's ops are too
Op = ReduceOp | LocatedOp | Function | TorchOp

NUMBERS = (int, float, complex, np.number, np.bool_)

UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "mean": np.add,
    "any": np.logical_or,
    "all": np.logical_and,
}
LOCATED = {"minloc": "min", "maxloc": "max"}

_NAMES = {name: name for name in (*UFUNCS, *LOCATED)}
_NAMES |= {"avg": "mean", "average": "mean", "product": "prod", "lor": "any", "land": "all"}

# The meanings of MPI's and torch's constants. Those that have no name here become functions.
_CONSTANTS: dict[str, str | Function] = {
    **{name.upper(): meaning for name, meaning in _NAMES.items()},
    "BAND": np.bitwise_and,
    "BOR": np.bitwise_or,
    "BXOR": np.bitwise_xor,
    "LXOR": np.logical_xor,
}

# The meanings of NumPy's and torch's functions.
_FUNCTIONS = {
    **{name: name for name in UFUNCS},
    **{ufunc.__name__: name for name, ufunc in UFUNCS.items() if name != "mean"},
    "amin": "min",
    "amax": "max",
    "mul": "prod",
}

# These mean a named op only on numbers and arrays: ``+`` also joins lists.
_ON_NUMBERS = ((operator.add, "sum"), (operator.mul, "prod"), (min, "min"), (max, "max"))

# The meanings found so far, by id, since MPI's ops have no hash. Holding each op keeps its id from
# being reused.
_known: dict[int, tuple[object, str | Function]] = {
    id(each): (each, each.__name__) for each in (sum, any, all)
}


def _canonical(op: Any) -> Any:
    """What another library's constant or function means here, or else ``op`` itself."""
    if known := _known.get(id(op)):
        return known[1]
    mpi, c10d = sys.modules.get("mpi4py.MPI"), sys.modules.get("torch.distributed")
    if _is_a(op, c10d, "ReduceOp"):  # an instance, or one of the class's constants
        name = getattr(op, "op", op).name
        return _meaning(op, c10d.ReduceOp, name, _CONSTANTS)  # type: ignore[union-attr]
    if _is_a(op, mpi, "Op"):
        name = next((name for name in _CONSTANTS if op == getattr(mpi, name, None)), "")
        return _meaning(op, mpi, name, _CONSTANTS)
    name = getattr(op, "__name__", None)
    if type(name) is str and name in _FUNCTIONS:
        for library in (np, sys.modules.get("torch")):
            if op is getattr(library, name, None):
                return _meaning(op, library, name, _FUNCTIONS)
    return op


def _is_a(op: object, module: object, class_name: str) -> bool:
    return isinstance(op, getattr(module, class_name, ()))


def _meaning(op: object, owner: object, name: str, meanings: dict[str, Any]) -> Any:
    if name in meanings and op is getattr(owner, name, None):
        _known[id(op)] = op, meanings[name]
    return meanings.get(name, op)


def resolve(op: Any, values: Iterable[object] = ()) -> str | Function:
    """The op's name here, or else the user's function. ``values`` are what it will combine."""
    op = _NAMES.get(op.strip().lower(), op) if isinstance(op, str) else _canonical(op)
    if isinstance(op, str) and op in _NAMES:
        return op
    is_foreign = _is_a(op, sys.modules.get("mpi4py.MPI"), "Op") or _is_a(
        op, sys.modules.get("torch.distributed"), "ReduceOp"
    )
    if is_foreign or not callable(op):
        if hasattr(op, "shape") and not isinstance(op, np.generic):
            raise ConfigError(
                "an array is not an op. If it is for the result, pass it by name, as out=."
            )
        raise ConfigError(
            f"{f'this {type(op).__name__}' if is_foreign else repr(op)} is not an op. Use one of: "
            f"{', '.join((*UFUNCS, *LOCATED))}; or a function of two values."
        )
    name = next((name for function, name in _ON_NUMBERS if op is function), None)
    return name if name and all(map(_is_numeric, values)) else op


def is_function(op: Any) -> bool:
    """Whether ``op`` may be called on the members' values, which must then not be converted."""
    return callable(_canonical(op))


def _is_numeric(x: object) -> bool:
    if buffers.has_own_arithmetic(type(x)):
        return False
    if isinstance(x, np.ndarray):
        return x.dtype.kind in "biufc"
    return isinstance(x, NUMBERS) or buffers.is_tensor(x)


def identity(op: str, dtype: np.dtype) -> Any:
    """The value that changes nothing when ``op`` combines it with another."""
    if op not in ("min", "max"):
        return dtype.type(UFUNCS[op].identity)
    if dtype.kind in "iu":
        return dtype.type(np.iinfo(dtype).max if op == "min" else np.iinfo(dtype).min)
    if dtype.kind == "b":
        return np.bool_(op == "min")
    extreme = np.inf if op == "min" else -np.inf
    return dtype.type(complex(extreme, extreme) if dtype.kind == "c" else extreme)
