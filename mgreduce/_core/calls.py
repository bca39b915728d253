"""An elementwise call as the user wrote it, and the nodes that give the same values."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from mgreduce._core.dtypes import supported
from mgreduce._core.expression import BOOL, Nodes
from mgreduce._core.operations import OPERATIONS, UFUNCS

_OPERATORS = {
    "add": ("add", "+"),
    "sub": ("subtract", "-"),
    "mul": ("multiply", "*"),
    "truediv": ("divide", "/"),
    "floordiv": ("floor_divide", "//"),
    "mod": ("remainder", "%"),
    "pow": ("power", "**"),
    "and_": ("bitwise_and", "&"),
    "or_": ("bitwise_or", "|"),
    "xor": ("bitwise_xor", "^"),
    "lshift": ("left_shift", "<<"),
    "rshift": ("right_shift", ">>"),
    "lt": ("less", "<"),
    "le": ("less_equal", "<="),
    "gt": ("greater", ">"),
    "ge": ("greater_equal", ">="),
    "eq": ("equal", "=="),
    "ne": ("not_equal", "!="),
    "neg": ("negative", "-"),
    "pos": ("positive", "+"),
    "invert": ("invert", "~"),
    "inv": ("invert", "~"),
    "abs": ("absolute", ""),
}
SYMBOLS = {name: symbol for name, symbol in _OPERATORS.values() if symbol}
_COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")
_EXTREMES = ("minimum", "maximum", "fmin", "fmax")
_HALF, _SINGLE = np.dtype(np.float16), np.dtype(np.float32)
# These take at most three roundings. With NumPy's own error, more could exceed the promised 4 ulp.
_MULTIPLIED_EXPONENTS = (3, 4, -2, -3)
# The square of the largest float32 whose cube is finite. It is rounded up so far that the product
# would overflow. No other dtype or exponent has such a base.
_OVERFLOWING_SQUARE = np.square(np.float32(6.9814636e12))


def astype(values: Any, dtype: np.dtype) -> Any:
    return values.astype(dtype)


def either(condition: Any, chosen: Any, other: Any) -> Any:
    """As `np.where`, but it keeps masks, as the concatenation that it may stand for does."""
    if np.ma.isMaskedArray(chosen) or np.ma.isMaskedArray(other):
        return np.ma.where(condition, chosen, other)
    return np.where(condition, chosen, other)


_FUNCTIONS: list[tuple[Any, str]] = [
    *((getattr(operator, spelling), name) for spelling, (name, _) in _OPERATORS.items()),
    *((operation.function, name) for name, operation in UFUNCS.items()),
    *((getattr(np, name), name) for name in ("where", "clip", "real", "imag")),
    (abs, "absolute"),
    (astype, "astype"),
    (either, "where"),
]
_NAMES = {id(function): name for function, name in _FUNCTIONS}


def name_of(function: Any) -> str | None:
    """The name of a known function, or None. It goes by identity: anyone can name one `add`."""
    return _NAMES.get(id(function))


class LackingError(TypeError):
    """The call can't be expressed as nodes that give the same values."""


class Literal(NamedTuple):
    """An argument that isn't an array. It tells 1, 1.0 and True apart, and 0.0 from -0.0."""

    value: Any
    identity: str

    @classmethod
    def of(cls, value: Any) -> Literal | None:
        if type(value) is np.ndarray and not value.ndim:
            value = value[()]
        if isinstance(value, np.number | np.bool_):
            return cls(value, f"{value.dtype} {value.tobytes().hex()}")
        plain = value is None or type(value) in (bool, int, float, complex)
        return cls(value, repr(value)) if plain or isinstance(value, np.dtype) else None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Literal) and self.identity == other.identity

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.identity)


class Elementwise(NamedTuple):
    function: Callable[..., Any]  # one that `name_of` knows
    arguments: tuple[Literal | None, ...]  # None stands for the next array

    def __call__(self, *arrays: Any) -> Any:
        given = iter(arrays)
        return self.function(*[next(given) if a is None else a.value for a in self.arguments])


class Lowered(NamedTuple):
    """A call as expression nodes, in which load number k reads the call's array number k."""

    nodes: Nodes
    root: int
    inexact: bool  # whether the back ends may differ in the last bits

    @property
    def dtype(self) -> np.dtype:
        return self.nodes.dtype(self.root)


@lru_cache(maxsize=4096)
def lowered(call: Elementwise, dtypes: tuple[np.dtype, ...]) -> Lowered:
    """Turns a call into nodes. Raises what NumPy would for these dtypes, or `LackingError`."""
    builder = _Lowering(call, dtypes)
    with np.errstate(all="ignore"):
        root = builder.root()
    return Lowered(builder.nodes, root, builder.inexact)


_Argument = int | Literal  # an array's node


class _Lowering:
    def __init__(self, call: Elementwise, dtypes: tuple[np.dtype, ...]) -> None:
        self.nodes, self.inexact = Nodes(), False
        self._call, self._dtypes, self._name = call, dtypes, str(name_of(call.function))

    def root(self) -> int:
        loads = (self.nodes.load(k, supported(dtype)) for k, dtype in enumerate(self._dtypes))
        arguments: list[Any] = [next(loads) if arg is None else arg for arg in self._call.arguments]
        if self._name == "astype":
            return self._astype(arguments[0], supported(arguments[1].value))
        if any(isinstance(getattr(argument, "value", 0), np.dtype) for argument in arguments):
            raise self._lacking()
        result = self._sample_result(1)
        if not isinstance(result, np.ndarray):
            raise self._lacking()
        dtype = supported(result.dtype)
        special = getattr(self, f"_{self._name}", None)
        root = special(dtype, *arguments) if special else self._ufunc(self._name, *arguments)
        if self.nodes.dtype(root) != dtype:
            raise self._lacking()
        return root

    def _sample_result(self, value: float) -> Any:
        return self._call(*[np.full(2, value).astype(dtype) for dtype in self._dtypes])

    def _lacking(self) -> LackingError:
        return LackingError(f"{self._name} of {' and '.join(map(str, self._dtypes))}")

    def _as(self, argument: _Argument, dtype: np.dtype) -> int:
        """The node of `argument` converted to `dtype`, with float16 then widened to float32."""
        working = _SINGLE if dtype == _HALF else dtype
        if isinstance(argument, Literal):
            return self.nodes.number(np.asarray(argument.value, dtype).astype(working))
        return self.nodes.cast(self.nodes.cast(argument, dtype), working)

    def _apply(self, name: str, dtype: np.dtype, *inputs: int) -> int:
        operation, kind = OPERATIONS[name], self.nodes.dtype(inputs[-1]).kind
        if kind not in operation.kinds:
            raise self._lacking()
        self.inexact |= kind in operation.inexact
        node = self.nodes.apply(name, _SINGLE if dtype == _HALF else dtype, *inputs)
        return self.nodes.cast(node, dtype)

    def _loop_dtypes(self, name: str, arguments: Sequence[_Argument]) -> tuple[np.dtype, ...]:
        def kind(argument: _Argument) -> Any:
            if not isinstance(argument, Literal):
                return self.nodes.dtype(argument)
            weak = type(argument.value) in (int, float, complex)
            return type(argument.value) if weak else np.asarray(argument.value).dtype

        ufunc: Any = UFUNCS[name].function
        if len(arguments) != ufunc.nin:
            raise self._lacking()
        return tuple(map(supported, ufunc.resolve_dtypes((*map(kind, arguments), None))))

    def _ufunc(self, name: str, *arguments: _Argument) -> int:
        *dtypes, result = self._loop_dtypes(name, arguments)
        try:
            inputs = list(map(self._as, arguments, dtypes))
        except OverflowError:
            if name not in _COMPARISONS:
                raise
            # NumPy can compare with a Python integer beyond the dtype. All elements then agree.
            [array] = [argument for argument in arguments if not isinstance(argument, Literal)]
            constant = "equal" if self._sample_result(1)[0] else "not_equal"
            return self._apply(constant, BOOL, array, array)
        if name in _EXTREMES and result == _HALF:
            inputs.reverse()  # of two zeros, NumPy's float16 loops give the first
        return self._apply(name, result, *inputs)

    def _astype(self, array: int, dtype: np.dtype) -> int:
        if self.nodes.dtype(array).kind == "c" and dtype.kind not in "cb":
            raise LackingError(f"astype from {self._dtypes[0]} to {dtype}. Take .real first")
        if self.nodes.dtype(array).kind == "f" and dtype.kind in "iu":
            return self._apply("to_integer", dtype, self._as(array, self.nodes.dtype(array)))
        return self.nodes.cast(array, dtype)

    def _real(self, dtype: np.dtype, array: int) -> int:
        return array if self.nodes.dtype(array) == dtype else self._apply("real", dtype, array)

    def _imag(self, dtype: np.dtype, array: int) -> int:
        return self._apply("imag", dtype, self._as(array, self.nodes.dtype(array)))

    def _where(self, dtype: np.dtype, condition: _Argument, *choices: _Argument) -> int:
        def choice(given: _Argument) -> _Argument:
            if not isinstance(given, Literal):
                return given
            # Unlike a ufunc, np.where wraps a Python integer that the dtype can't hold.
            value = np.where(True, given.value, np.zeros(1, dtype))[0]
            return Literal(value, "")

        inputs = [self._as(choice(given), dtype) for given in choices]
        return self._apply("where", dtype, self._as(condition, BOOL), *inputs)

    def _clip(self, dtype: np.dtype, array: _Argument, *bounds: _Argument) -> int:
        if isinstance(array, Literal) or len(bounds) != 2 or dtype.kind == "c":
            raise self._lacking()
        # Between two numbers NumPy keeps a zero's sign, and otherwise gives the bound's.
        both = all(isinstance(bound, Literal) and bound.value is not None for bound in bounds)
        keeps = both or (dtype == _HALF)
        value = self._as(array, dtype)
        for name, bound in zip(("maximum", "minimum"), bounds, strict=True):
            if isinstance(bound, Literal) and bound.value is None:
                continue
            with suppress(OverflowError):  # a bound beyond the dtype's, which NumPy has allowed
                pair = value, self._as(bound, dtype)
                value = self._apply(name, self.nodes.dtype(value), *pair[:: -1 if keeps else 1])
        return self.nodes.cast(value, dtype)

    def _power(self, dtype: np.dtype, base: _Argument, exponent: _Argument) -> int:
        if not isinstance(exponent, Literal):
            if dtype.kind == "i" and self.nodes.dtype(exponent).kind == "i":
                # NumPy raises on a negative exponent, which a kernel can't do.
                raise LackingError("an integer's power with an array of signed exponents")
            return self._ufunc("power", base, exponent)
        # NumPy has exact short cuts. Only sqrt gives NaN for -inf.
        if exponent.value == 2:
            return self._apply("square", dtype, self._as(base, dtype))
        if exponent.value == -1:
            return self._apply("reciprocal", dtype, self._as(base, dtype))
        if dtype.kind != "c" and exponent.value in _MULTIPLIED_EXPONENTS:
            return self._whole_power(dtype, self._as(base, dtype), int(exponent.value))
        if exponent.value != 0.5:
            return self._ufunc("power", base, exponent)
        root = self._apply("sqrt", dtype, value := self._as(base, dtype))
        if self._dtypes[0].kind != "f" or np.isnan(self._sample_result(-np.inf)[0]):
            return root
        is_infinite = self._apply("isinf", BOOL, value)
        chosen = self._apply("where", dtype, is_infinite, value, self._as(root, dtype))
        return self._apply("absolute", dtype, self._as(chosen, dtype))

    def _whole_power(self, dtype: np.dtype, base: int, exponent: int) -> int:
        """Raises `base` to a power by multiplying and dividing, several times as fast as pow."""
        self.inexact |= dtype.kind == "f"  # the bits differ from those of the array's own library
        working = self.nodes.dtype(base)
        power = base if exponent == -2 else self._apply("square", working, base)
        if exponent == 4:
            power = self._apply("square", working, power)
        elif exponent == 3:
            if dtype == _SINGLE:
                risky = self.nodes.number(np.asarray(_OVERFLOWING_SQUARE))
                safe = self.nodes.number(np.asarray(np.nextafter(_OVERFLOWING_SQUARE, 0)))
                is_risky = self._apply("equal", BOOL, power, risky)
                power = self._apply("where", working, is_risky, safe, power)
            power = self._apply("multiply", working, power, base)
        else:
            # Dividing by the last factor keeps subnormal results, whose reciprocals overflow.
            power = self._apply("divide", working, self._apply("reciprocal", working, power), base)
        return self.nodes.cast(power, dtype)
