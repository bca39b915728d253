"""`lazy`, which notes elementwise steps on NumPy and CuPy arrays for a statistic to take."""

from __future__ import annotations

import operator
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import islice
from math import prod
from typing import Any, NoReturn, TypeVar, overload

import dask.array as da
import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import DTypeLike

from mgreduce._backends import moving
from mgreduce._backends.piecewise import Sources
from mgreduce._compat.arrays import Unevaluated, as_array, is_masked, without_expression
from mgreduce._compat.dask_array_calls import taking_dask_array
from mgreduce._compat.dask_array_nodes import foreign_type
from mgreduce._compat.labelled_arrays import is_labelled_type
from mgreduce._core import stencils
from mgreduce._core.calls import Elementwise, LackingError, Literal, astype, lowered, name_of
from mgreduce._core.dtypes import native, supported
from mgreduce._core.request import Array, Shape
from mgreduce._core.trees import Leaf, Script, Tree, flatten, in_order
from mgreduce._core.views import (
    Along,
    Run,
    View,
    broadcasting,
    compact,
    compact_shape,
    is_piecewise,
    through,
    transposing,
    viewed,
)

_DaskArray = TypeVar("_DaskArray", bound=da.Array)
_leaves: weakref.WeakValueDictionary[Any, Tree] = weakref.WeakValueDictionary()
_as_any_array = taking_dask_array(as_array)
_joint_shape = lru_cache(maxsize=1024)(np.broadcast_shapes)


class _MissingError(TypeError, AttributeError):
    """A TypeError for a missing attribute. It is an AttributeError too, so that `hasattr` works."""


def _refuse(what: str, error: type[TypeError] = TypeError) -> NoReturn:
    raise error(
        f"mgreduce.lazy doesn't support {what}. Do that before lazy(), and give the finished "
        "expression to a statistic, such as mgreduce.sum."
    )


def _method(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Expression]:
    if reflected:
        return lambda self, other: _apply(function, other, self)
    return lambda *arguments: _apply(function, *arguments)


def _both_ways(function: Callable[..., Any]) -> tuple[Callable[..., Expression], ...]:
    return _method(function), _method(function, reflected=True)


class Expression(Unevaluated):
    """Elementwise steps and views that have yet to run. It doesn't copy the arrays it reads."""

    __slots__ = ("_on_gpu", "_tree")

    def __init__(self, tree: Tree, on_gpu: bool) -> None:
        self._tree, self._on_gpu = tree, on_gpu

    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv)
    __mod__, __rmod__ = _both_ways(operator.mod)
    __pow__, __rpow__ = _both_ways(operator.pow)
    __and__, __rand__ = _both_ways(operator.and_)
    __or__, __ror__ = _both_ways(operator.or_)
    __xor__, __rxor__ = _both_ways(operator.xor)
    __lshift__, __rlshift__ = _both_ways(operator.lshift)
    __rshift__, __rrshift__ = _both_ways(operator.rshift)
    __lt__, __le__ = _method(operator.lt), _method(operator.le)
    __gt__, __ge__ = _method(operator.gt), _method(operator.ge)
    __eq__, __ne__ = _method(operator.eq), _method(operator.ne)  # type: ignore[assignment]
    __neg__, __pos__ = _method(operator.neg), _method(operator.pos)
    __abs__, __invert__ = _method(operator.abs), _method(operator.invert)
    __hash__ = None  # type: ignore[assignment]

    @property
    def shape(self) -> Shape:
        return self._tree.shape

    @property
    def dtype(self) -> np.dtype:
        return self._tree.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def real(self) -> Expression:
        return _apply(np.real, self)

    @property
    def imag(self) -> Expression:
        return _apply(np.imag, self)

    @property
    def T(self) -> Expression:
        return self.transpose()

    def conj(self) -> Expression:
        return _apply(np.conjugate, self) if self.dtype.kind == "c" else self

    conjugate = conj

    def astype(self, dtype: DTypeLike, copy: bool = True) -> Expression:
        return _apply(astype, self, np.dtype(dtype))

    def clip(self, min: Any = None, max: Any = None, out: None = None) -> Expression:
        return self.__array_function__(np.clip, (), (self, min, max), {"out": out})

    def transpose(self, *axes: Any) -> Expression:
        return _reordered(np.ndarray.transpose, self, *axes)

    def swapaxes(self, axis1: int, axis2: int) -> Expression:
        return _reordered(np.swapaxes, self, axis1, axis2)

    def __getitem__(self, index: Any) -> Expression:
        spelled: list[Any] = []
        for item in index if isinstance(index, tuple) else [index]:
            if type(item) is slice:
                spelled += slice, item.start, item.stop, item.step
            elif item is None or item is ... or _is_whole_number(item):
                spelled.append(item)
            else:
                _refuse(f"an index of type {type(item).__name__}, only slices and integers")
        try:
            return self._viewed(*_indexing(self._tree.shape, *spelled))
        except TypeError:  # a slice's ends may be arrays, which can't be hashed
            return self._viewed(*_indexing.__wrapped__(self._tree.shape, *spelled))

    def _viewed(self, view: View, shape: Shape) -> Expression:
        return Expression(Tree(shape, self._tree.dtype, None, [(self._tree, view)]), self._on_gpu)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        if method != "__call__":
            _refuse(f"{ufunc.__name__}.{method}")
        if keywords or not name_of(ufunc):
            _refuse(ufunc.__name__ + "".join(f" with {name}=" for name in keywords))
        return _apply(ufunc, *inputs)

    def __array_function__(self, function: Any, _: Any, inputs: Any, keywords: Any) -> Any:
        if function not in _FUNCTIONS:
            _refuse(function.__name__)
        if keywords.pop("out", None) is not None:
            _refuse(f"{function.__name__} with out=")
        return _FUNCTIONS[function](*inputs, **keywords)

    def __cupy_override_elementwise_kernel__(self, kernel: Any, *inputs: Any, **given: Any) -> Any:
        """CuPy's ufuncs call this. Their kernels have NumPy's names, after a prefix."""
        name = kernel.name.removeprefix("cupy_")
        function: Any = getattr(np, name, None)
        if name == kernel.name or not name_of(function):
            _refuse(name)
        return function(*inputs, **given)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"an expression has no attribute {name!r}")
        _refuse(name, _MissingError)

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        _refuse("conversion to an array")

    def __bool__(self) -> NoReturn:
        _refuse("truth values. Write & and | in place of `and` and `or`")

    def __matmul__(self, _: Any) -> NoReturn:
        _refuse("matmul")

    def __len__(self) -> int:
        return len(_hollow(self.shape))

    def __repr__(self) -> str:
        return f"<mgreduce.lazy expression of shape {self.shape} and dtype {self.dtype}>"

    def _lies_on_gpu(self) -> bool:
        return self._on_gpu

    def _as_dask(self) -> da.Array:
        script, sources = steps_and_sources([self], exact_only=False)
        # A stencil's tables are on the host, and CuPy refuses to combine those with its arrays.
        if any(is_piecewise(view) for _, view in sources):
            sources = [(moving.beside(array, sources[0][0]), view) for array, view in sources]
        leaves = [_as_dask_view(array, view, self.shape) for array, view in sources]
        return da.broadcast_to(script.evaluate(leaves)[0], self.shape)


@overload
def lazy(a: _DaskArray) -> _DaskArray: ...  # type: ignore[overload-overlap]
@overload
def lazy(a: Any) -> Expression: ...
def lazy(a: Any) -> Any:
    """Make a NumPy or CuPy array the start of an expression, which a statistic takes in one pass.

    Operators, NumPy's elementwise functions, slices, transposes, `roll`, `diff` and `gradient`
    then compute nothing, and need no temporary. The array is read when the statistic is called.
    A Dask array is lazy already, and is returned as it is.

    >>> a, b = np.array([1.0, 2, 3]), np.array([1.0, 4, 6])
    >>> mgreduce.sum((mgreduce.lazy(a) - b) ** 2)
    np.float64(13.0)
    """
    if type(a) is not np.ndarray and is_labelled_type(type(a)) and np.ndim(a):
        raise TypeError(
            f"mgreduce.lazy pairs arrays by position, and would ignore a {type(a).__name__}'s "
            "names and labels. Line the arrays up first, and pass their .data or .to_numpy()."
        )
    array = a if type(a) is np.ndarray or moving.is_on_gpu(a) else _as_any_array(a)
    if isinstance(array, (Expression, da.Array, foreign_type())):
        return array
    if is_masked(array):
        raise TypeError("mgreduce.lazy takes no masked array. Pass a.data, and where=~a.mask.")
    supported(array.dtype)
    if (small := compact(array)) is not array:
        return lazy(small)._viewed(broadcasting(small.shape, array.shape), array.shape)
    return Expression(_leaf(array), moving.is_on_gpu(array))


def _hollow(shape: Shape) -> np.ndarray:
    """Makes an array of this shape that takes no memory, to ask NumPy about shapes."""
    return np.ndarray(shape, bool, b"\0", 0, (0,) * len(shape))


def _is_whole_number(item: Any) -> bool:
    return isinstance(item, int | np.integer) and not isinstance(item, bool)


@lru_cache(maxsize=1024, typed=True)
def _indexing(shape: Shape, *spelled: Any) -> tuple[View, Shape]:
    """Returns the view and the shape that an index gives.

    Python 3.11 can't hash a slice, so each comes as four items: `slice`, start, stop and step.
    """
    words = iter(spelled)
    items = [slice(*islice(words, 3)) if word is slice else word for word in words]
    new_shape = _hollow(shape)[tuple(items)].shape  # raises NumPy's own errors
    rest = [slice(None)] * (len(shape) - sum(i is not None and i is not ... for i in items))
    at = items.index(...) if ... in items else len(items)
    view: list[Along] = []
    axis = 0
    for item in (*items[:at], *rest, *items[at + 1 :]):
        if item is not None:
            span: Any = range(shape[len(view)])[item]
            is_slice = isinstance(span, range)
            view.append(Along(axis, span.start, span.step) if is_slice else Along(None, span))
        axis += item is None or isinstance(item, slice)
    return tuple(view), new_shape


def _leaf(array: Array) -> Tree:
    """Returns the one tree that stands for this array, so that a kernel loads it once."""
    key = id(array), array.shape, array.dtype
    return _leaves.get(key) or _leaves.setdefault(key, Tree(array.shape, array.dtype, holder=array))


def _apply(function: Callable[..., Any], *arguments: Any) -> Any:
    # One plain loop, since a call's Python takes nearly as long as a kernel on 512³.
    literals: list[Literal | None] = []
    arrays: list[Any] = []
    for argument in arguments:
        is_expression = type(argument) is Expression
        literals.append(literal := None if is_expression else Literal.of(argument))
        if literal is None:
            arrays.append(argument if is_expression else lazy(argument))
    call = Elementwise(function, tuple(literals))
    if set(map(type, arrays)) != {Expression}:
        return taking_dask_array(call.__call__)(*map(without_expression, arrays))
    trees = [array._tree for array in arrays]
    try:
        dtype = lowered(call, tuple([native(tree.dtype) for tree in trees])).dtype
    except LackingError as error:
        _refuse(str(error))
    shape = _joint_shape(*[tree.shape for tree in trees])
    branches = [(tree, broadcasting(tree.shape, shape)) for tree in trees]
    on_gpu = True in [array._on_gpu for array in arrays]
    return Expression(Tree(shape, dtype, call, branches), on_gpu)


def _reordered(function: Any, a: Expression, *arguments: Any, **keywords: Any) -> Expression:
    order = function(np.empty(tuple(range(a.ndim))), *arguments, **keywords).shape
    return a._viewed(transposing(order), tuple([a.shape[axis] for axis in order]))


def _broadcast_to(array: Expression, shape: Any, subok: bool = False) -> Expression:
    shape = np.broadcast_to(_hollow(array.shape), shape).shape
    return array._viewed(broadcasting(array.shape, shape), shape)


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    return _apply(np.clip, a, min if a_min is None else a_min, max if a_max is None else a_max)


def _where(*arguments: Any) -> Any:
    return _apply(np.where, *arguments) if len(arguments) == 3 else _refuse("nonzero")


def _roll(a: Expression, shift: Any, axis: Any = None) -> Expression:
    rolling = _rolling if type(shift) is type(axis) is int else _rolling.__wrapped__
    return a._viewed(rolling(a.shape, shift, axis), a.shape)


@lru_cache(maxsize=1024)
def _rolling(shape: Shape, shift: Any, axis: Any) -> View:
    if axis is None and sum(length > 1 for length in shape) > 1:
        _refuse("roll without an axis, which flattens the array")
    np.roll(np.empty((1,) * len(shape)), shift, axis)  # raises NumPy's own errors
    if axis is None:
        axis = [shape.index(max(shape))] if shape else []
    view = broadcasting(shape, shape)
    for places, number in np.broadcast(shift, normalize_axis_tuple(axis, len(shape), None, True)):
        length = shape[number]
        moved = int(places) % (length or 1)
        runs = Run(length - moved, 1, moved), Run(0, 1, length - moved)
        view = through(view, stencils.taking(shape, int(number), runs), shape)
    return view


def _diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = ..., append: Any = ...) -> Any:
    ends = {"prepend": prepend, "append": append}
    ends = {name: lazy(end) for name, end in ends.items() if end is not ...}
    a = lazy(a)
    if any(type(operand) is not Expression for operand in (a, *ends.values())):
        ends = {name: without_expression(end) for name, end in ends.items()}
        return taking_dask_array(da.diff)(without_expression(a), n, axis, **ends)
    np.diff(np.empty((0,) * a.ndim), min(n, 1), axis)  # raises NumPy's own errors
    if n == 0:
        return a
    axis = normalize_axis_index(axis, a.ndim)
    if ends:
        layer = (*a.shape[:axis], 1, *a.shape[axis + 1 :])
        parts = [part for part in (ends.get("prepend"), a, ends.get("append")) if part is not None]
        a = _concatenated([p if p.ndim else _broadcast_to(p, layer) for p in parts], axis)
    before, minus = (slice(None),) * axis, np.not_equal if a.dtype == bool else np.subtract
    for _ in range(n):
        a = minus(a[(*before, slice(1, None))], a[(*before, slice(-1))])
    return a


def _concatenated(parts: Sequence[Expression], axis: int) -> Expression:
    empty = [np.empty([n * (a != axis) for a, n in enumerate(p.shape)], p.dtype) for p in parts]
    dtype = np.concatenate(empty, axis).dtype  # raises NumPy's own errors
    parts = [part for part in parts if part.shape[axis]] or parts[:1]
    trees = [(part if part.dtype == dtype else part.astype(dtype))._tree for part in parts]
    return Expression(stencils.concatenation(trees, axis, _table), any(p._on_gpu for p in parts))


def _gradient(f: Any, *spacings: Any, axis: Any = None, edge_order: Any = 1) -> Any:
    given: list[Any] = [s if np.isscalar(s) else np.asarray(moving.to_host(s)) for s in spacings]
    axes = range(f.ndim) if axis is None else normalize_axis_tuple(axis, f.ndim)
    if not given or (len(given) == 1 and not np.ndim(given[0])):
        given = (given or [1.0]) * len(axes)
    if len(given) != len(axes):
        raise TypeError("invalid number of arguments")
    slopes = []
    for number, spacing in zip(axes, given, strict=True):
        length = f.shape[number]
        line = np.zeros(length if np.ndim(spacing) else min(length, 3), f.dtype)
        with np.errstate(all="ignore"):  # raises NumPy's own errors
            dtype = np.gradient(line, spacing, edge_order=edge_order).dtype
        if not stencils.is_usable_spacing(spacing):
            _refuse(f"gradient with a spacing of {np.asarray(spacing).dtype}")
        how = stencils.Gradient(number, spacing, 1 if edge_order == 1 else 2, (length,))
        floats = f if f.dtype == dtype else f.astype(dtype)
        slopes.append(Expression(stencils.gradient(floats._tree, how, _table), f._on_gpu))
    return slopes[0] if len(slopes) == 1 else tuple(slopes)


def _table(values: np.ndarray) -> Tree:
    return Tree(values.shape, values.dtype, holder=values, is_inner=True)


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.where: _where,
    np.clip: _clip,
    np.roll: _roll,
    np.diff: _diff,
    np.gradient: _gradient,
    np.broadcast_to: _broadcast_to,
    np.astype: Expression.astype,
    **{function: _method(function) for function in (np.real, np.imag)},
    **{f: partial(_reordered, f) for f in (np.transpose, np.swapaxes, np.moveaxis)},
    **{getattr(np, name): operator.attrgetter(name) for name in ("shape", "ndim")},
}


def steps_and_sources(arrays: Sequence[Any], exact_only: bool) -> tuple[Script, Sources]:
    """Returns the steps of expressions that broadcast to the first, and the views they read."""
    trees = [array._tree if isinstance(array, Expression) else _leaf(array) for array in arrays]
    shape = trees[0].shape

    def rank(leaf: Leaf) -> tuple[bool, ...]:
        tree, view = leaf
        return not tree.is_inner, compact_shape(view, shape) == shape, moving.is_on_gpu(tree.holder)

    script, leaves = flatten(trees, rank, lambda tree, _: exact_only and _is_inexact(tree))
    made = _stepwise(unfused) if (unfused := [tree for tree, _ in leaves if tree.branches]) else {}
    return script, [(made.get(tree, tree.holder), view) for tree, view in leaves]


def _as_dask_view(array: Array, view: View, shape: Shape) -> da.Array:
    if is_piecewise(view):  # Dask slices and concatenates it, so that nothing is copied yet
        return viewed(da.from_array(array, -1, name=False, asarray=False), view, shape)
    return da.from_array(compact(viewed(array, view, shape)), -1, name=False, asarray=False)


def viewed_whole(sources: Sources, shape: Shape) -> list[Array]:
    """Turns each source's view into one array, which is a copy if the view is piecewise."""
    views = [viewed(array, view, shape) for array, view in sources]
    return [moving.broadcast(views[0], shape), *views[1:]]


def _is_inexact(tree: Tree) -> bool:
    dtypes = tuple([native(branch.dtype) for branch, _ in tree.branches])
    return tree.call is not None and lowered(tree.call, dtypes).inexact


def _stepwise(wanted: Sequence[Tree]) -> dict[Tree, Array]:
    """Computes steps that aren't fused one at a time, with NumPy or CuPy."""
    order = in_order(wanted)
    values: dict[Tree, Array] = {}
    uses = Counter([*wanted, *(branch for tree in order for branch, _ in tree.branches)])
    for tree in order:
        arrays = [viewed(values[branch], view, tree.shape) for branch, view in tree.branches]
        for branch, _ in tree.branches:
            uses[branch] -= 1
            if not uses[branch]:
                del values[branch]
        if tree.call:
            lead = max(arrays, key=moving.is_on_gpu)
            with np.errstate(all="ignore"):
                arrays = [as_array(tree.call(*[moving.beside(array, lead) for array in arrays]))]
        values[tree] = moving.broadcast(arrays[0], tree.shape) if arrays else tree.holder
    return values
