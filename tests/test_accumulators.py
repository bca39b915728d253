"""The laws that every accumulator obeys."""

from functools import reduce
from itertools import pairwise

import numpy as np
import pytest
from samples import sample
from tables import loads

from mgreduce._accumulators import binned
from mgreduce._accumulators.binned_products import BASE_OF_THREE, BinnedProducts
from mgreduce._accumulators.comoments import CoMoments
from mgreduce._accumulators.extremum import ArgExtremum, Extremum, Reach
from mgreduce._accumulators.higher_moments import HigherMoments
from mgreduce._accumulators.moments import Moments
from mgreduce._accumulators.order import Ordered
from mgreduce._accumulators.product import IntegerProduct, ScaledProduct
from mgreduce._accumulators.sum import (
    CompensatedSum,
    Count,
    IntegerSum,
    LongSum,
    SumOfSquares,
    WideSum,
)
from mgreduce._backends import cpu, dispatch, moving
from mgreduce._core.request import Output, Piece, Request, Term
from mgreduce._core.twins import Accumulator, Element, Slab, ValueOf

I8, F4, F8, C8, C16 = map(np.dtype, ["i8", "f4", "f8", "c8", "c16"])
EXACT, CLOSE = 0, 1e-13
# An accumulator, the dtype that it is fed, and its tolerance.
LAWFUL = [
    (IntegerSum(), I8, EXACT),
    (LongSum(), I8, EXACT),
    (Count(), F4, EXACT),
    (WideSum(F8), F4, CLOSE),
    (CompensatedSum(C16), C8, CLOSE),
    (SumOfSquares(CompensatedSum(F8)), C8, CLOSE),
    (IntegerProduct(), I8, EXACT),
    (ScaledProduct(F8), F4, CLOSE),
    (ScaledProduct(C16), C8, CLOSE),
    (Extremum(F4, largest=True), F4, EXACT),
    (Extremum(I8, largest=False), I8, EXACT),
    (Extremum(C8, largest=False), C8, EXACT),
    (ArgExtremum(F4, largest=False), F4, EXACT),
    (ArgExtremum(C8, largest=True), C8, EXACT),
    (Reach(), F4, EXACT),
    (Moments(F8, precise=False), F4, 1e-10),
    (Moments(F8, precise=True), I8, CLOSE),
    (Moments(C16, precise=True), C8, CLOSE),
    (CoMoments(precise=False), F4, 1e-10),
    (CoMoments(precise=True), I8, CLOSE),
    (HigherMoments(precise=False), F4, 1e-10),
    (HigherMoments(precise=True), F4, CLOSE),
    (HigherMoments(precise=True), I8, CLOSE),
    (binned.SINGLE, F4, EXACT),
    (binned.DOUBLE, F4, EXACT),
    (binned.ComplexBinnedSum(binned.SINGLE), C8, EXACT),
    (BinnedProducts(binned.BinnedSum(4, BASE_OF_THREE), paired=True), F4, EXACT),
]
SHAPE = (48, 6)
PARTNERS = sample(SHAPE, F8, seed=2) + 100

each_accumulator = pytest.mark.parametrize(
    ("accumulator", "dtype", "tolerance"), LAWFUL, ids=[row[0].cuda_type for row in LAWFUL]
)


@pytest.fixture(autouse=True)
def quiet():
    with np.errstate(all="ignore"):
        yield


def values_of(dtype):
    """Floats have ties and several scales. Integers are odd, so that no product wraps to 0."""
    if dtype.kind == "i":
        return sample(SHAPE, dtype) | 1
    scales = np.ldexp(1.0, np.arange(SHAPE[0]) % 3 * 30 - 30)[:, None]
    values = ((sample(SHAPE, dtype) + 4) * scales).astype(dtype)
    values[24:] = values[:24]
    return values


def valid_flags():
    """The first column is all valid, and the last is not valid at all."""
    return np.random.default_rng(1).random(SHAPE) < np.linspace(1, 0, SHAPE[1])


def state_of(accumulator, values, valid, rows):
    slab = Slab(values[rows], None if valid is None else valid[rows], rows)
    return accumulator.reduce(slab._replace(partners=PARTNERS[rows]))


def identity(accumulator):
    zeros = np.zeros(SHAPE[1], accumulator.state)
    return tuple(zeros[name] for name in zeros.dtype.names)


def assert_agree(found, model, tolerance):
    if tolerance:
        np.testing.assert_allclose(found, model, rtol=tolerance)
    else:
        np.testing.assert_array_equal(found, model, strict=True)


def test_every_accumulator_is_listed():
    def leaves(kind):
        below = [sub for sub in kind.__subclasses__() if sub.__module__.startswith("mgreduce.")]
        return set().union(*map(leaves, below)) if below else {kind}

    # Quantiles have no state to merge.
    assert {type(row[0]) for row in LAWFUL} == leaves(Accumulator) - {Ordered, Element}


@each_accumulator
def test_fields_fit_the_state(accumulator, dtype, tolerance):
    state = state_of(accumulator, values_of(dtype), None, np.arange(SHAPE[0]))
    layout = [(field.dtype, field.shape) for field in identity(accumulator)]
    for fields in state, accumulator.merge(state, state):
        assert [(field.dtype, field.shape) for field in fields] == layout
    assert accumulator.state.itemsize % 8 == 0


@each_accumulator
def test_identity_changes_nothing(accumulator, dtype, tolerance):
    values, rows = values_of(dtype), np.arange(SHAPE[0])
    state = state_of(accumulator, values, valid_flags(), rows)
    rubbish = np.full(SHAPE, np.nan if dtype.kind in "fc" else -1, dtype)
    nothing = state_of(accumulator, rubbish, np.zeros(SHAPE, bool), rows)
    for neutral in identity(accumulator), nothing:
        for merged in accumulator.merge(state, neutral), accumulator.merge(neutral, state):
            assert_agree(accumulator.value(merged), accumulator.value(state), EXACT)


@each_accumulator
@pytest.mark.parametrize("filtered", [False, True])
def test_any_split_merges_to_the_whole(accumulator, dtype, tolerance, filtered):
    values, valid = values_of(dtype), valid_flags() if filtered else None
    whole = accumulator.value(state_of(accumulator, values, valid, np.arange(SHAPE[0])))
    random = np.random.default_rng(0)
    for count in 1, 2, 7, SHAPE[0] - 1:
        rows = random.permutation(SHAPE[0])
        cuts = [0, *np.sort(random.choice(np.arange(1, SHAPE[0]), count, replace=False)), SHAPE[0]]
        states = [state_of(accumulator, values, valid, rows[a:b]) for a, b in pairwise(cuts)]
        assert_agree(accumulator.value(reduce(accumulator.merge, states)), whole, tolerance)
        while len(states) > 1:
            at = random.integers(len(states) - 1)
            states[at : at + 2] = [accumulator.merge(states[at + 1], states[at])]
        assert_agree(accumulator.value(states[0]), whole, tolerance)


def test_twins_agree_and_continue_each_other(kernels):
    dtypes = (F4, I8, C8)
    request = Request(
        "laws",
        2,
        (0,),
        *loads(*dtypes, F8, bool),
        tuple(Term(row[0], dtypes.index(row[1]), partner=3, valid=4) for row in LAWFUL),
        tuple(
            Output(ValueOf(), (number,), row[0].value(identity(row[0])).dtype)
            for number, row in enumerate(LAWFUL)
        ),
        index_strides=(1, 0),
    )
    arrays, shape = [*map(values_of, dtypes), PARTNERS, valid_flags()], SHAPE[1:]

    def half(start, put):
        piece = Piece(tuple(put(array[start : start + 24]) for array in arrays), (start, 0))
        return dispatch.PreparedFold(request, [piece], shape, "auto").partial()

    models = cpu.reduce(request, [Piece(tuple(arrays), (0, 0))], shape)
    on_gpu, on_host = half(0, kernels.put), half(24, np.asarray)
    assert kernels.holds(on_gpu)
    for partials in [on_host, on_gpu], [on_host, moving.to_host(on_gpu)]:
        results = dispatch.finalize(request, partials)
        for found, model, (_, _, tolerance) in zip(results, models, LAWFUL, strict=True):
            assert_agree(moving.to_host(found), model, tolerance)
