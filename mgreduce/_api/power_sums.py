"""The terms of reproducible moments: binned sums of values and of their exact products."""

from collections.abc import Sequence
from math import ceil

import numpy as np

from mgreduce._accumulators import binned
from mgreduce._accumulators.binned_products import BASE_OF_ONE, BASE_OF_THREE, BinnedProducts
from mgreduce._api.recipe_types import Data, TypedNode
from mgreduce._core.dtypes import is_narrow
from mgreduce._core.request import Term

_DOUBLE, _DOUBLE_BITS = np.dtype(np.float64), 53
# Light weights can make a variance any small share of the squared mean. With these bits it keeps
# its bound down to a share of 1e-50.
_KEPT_BITS_WITH_WEIGHTS = 264


def power_sums(
    data: Data, result: np.dtype, products: Sequence[Sequence[TypedNode]]
) -> tuple[Term, ...]:
    """The count or the total weight, and then the weighted sum of each of `products`.

    A product has one or two factors.
    """
    bits = max(_bits(factor.dtype) for factors in products for factor in factors)
    limbs = 1 + ceil(_kept_bits(data, result, bits) / binned.BITS)
    sums = [_sum_of(data, factors, limbs) for factors in products]
    if not data.weights:
        return data.count(), *sums
    return data.unweighted(binned.BinnedSum(limbs, BASE_OF_ONE), data.weights.number), *sums


def _kept_bits(data: Data, result: np.dtype, bits: int) -> int:
    """How many bits below the largest product a sum keeps, for values of so many `bits`."""
    if data.weights:
        return _KEPT_BITS_WITH_WEIGHTS
    # The result's accuracy, and 41 bits for the errors of as many values as a slice may hold.
    accurate = 66 if is_narrow(result) else 88
    if data.partner:
        # One array's small values may lose digits while the other varies only in its last bit.
        return accurate + bits
    # The squares of values near the largest are exact. Any other value makes the variance large.
    return max(accurate, 2 * bits + 4)


def _sum_of(data: Data, factors: Sequence[TypedNode], limbs: int) -> Term:
    nodes = data.nodes
    first, *others = [*factors, data.weights] if data.weights else factors
    source, bits = first.number, _bits(first.dtype)
    # A product that float64 holds exactly needs no more than a multiplication.
    while others and (bits := bits + _bits(others[0].dtype)) <= _DOUBLE_BITS:
        wide = [nodes.cast(number, _DOUBLE) for number in (source, others.pop(0).number)]
        source = nodes.apply("multiply", _DOUBLE, *wide)
    if bits <= _DOUBLE_BITS:
        return data.unweighted(binned.BinnedSum(limbs, BASE_OF_ONE), source)
    weight = others.pop().number if data.weights else None
    partner = others[0].number if others else None
    accumulator = BinnedProducts(binned.BinnedSum(limbs, BASE_OF_THREE), paired=bool(others))
    return data.unweighted(accumulator, source)._replace(partner=partner, weight=weight)


def _bits(dtype: np.dtype) -> int:
    return int(np.finfo(dtype).nmant) + 1 if dtype.kind == "f" else 8 * dtype.itemsize
