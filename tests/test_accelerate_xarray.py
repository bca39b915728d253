"""xarray's reductions, weights, windows and pairs under `accelerate`, against plain xarray."""

import numpy as np
import pytest
from clusters import connected
from labelled_scripts import SCRIPTS, assert_script_is_direct

xr = pytest.importorskip("xarray")

from test_accelerate_groups import SIZES, compare, lengths, pick, sample  # noqa: E402

NAMES = ["sum", "prod", "mean", "var", "std", "min", "max", "median", "count", "any", "all"]
WEIGHTED = ["sum", "mean", "var", "std", "sum_of_weights", "sum_of_squares"]
DIMS = ["time", "y", ("y", "x"), ["x", "time"], None, ...]


def some(rng, **choices):
    return {key: pick(rng, *values) for key, values in choices.items() if rng.random() < 0.3}


def keywords_for(rng, name):
    choices = {"keep_attrs": (True, False)}
    if name not in ("count", "any", "all", "sum_of_weights"):
        choices["skipna"] = True, False
    return some(rng, **choices)


def counts_for(rng, name):
    if name in ("sum", "prod"):
        return some(rng, min_count=(0, 1, 3))
    return some(rng, ddof=(1,)) if name in ("var", "std") else {}


def weights_for(rng, data):
    dims = pick(rng, ["y"], ["x", "y"], ["time"], ["time", "y", "x"], ["y", "member"])
    sizes = {dim: SIZES.get(dim, 2) for dim in dims}
    values = rng.integers(0, 5, [*sizes.values()]).astype(pick(rng, "f8", "f8", "f4", "i4", "?"))
    labels = {dim: data[dim] for dim in dims if dim in data.coords}
    weights = xr.DataArray(values, labels, dims, pick(rng, None, "area"), {"units": "m2"})
    if "time" in dims and rng.random() < 0.3:
        weights = weights.isel(time=slice(3, None))
    chunks = {dim: lengths(rng, size) for dim, size in weights.sizes.items()}
    return weights.chunk(chunks) if rng.random() < 0.3 else weights


def reduction(rng):
    data, name, dim = sample(rng), pick(rng, *NAMES), pick(rng, *DIMS)
    keywords = keywords_for(rng, name) | counts_for(rng, name)
    return lambda: getattr(data, name)(dim, **keywords)


def position(rng):
    data, name = sample(rng), pick(rng, "argmin", "argmax", "idxmin", "idxmax")
    dim, keywords = pick(rng, "time", "y"), keywords_for(rng, name)
    return lambda: getattr(data, name)(dim, **keywords)


def quantile(rng):
    data, dim = sample(rng, dtypes=("f4", "f8", "i2")), pick(rng, *DIMS)
    q, keywords = pick(rng, 0.3, [0.9], [0.1, 0.75]), keywords_for(rng, "quantile")
    keywords |= some(rng, method=("lower", "midpoint", "hazen"))
    return lambda: data.quantile(q, dim, **keywords)


def weighted(rng):
    data, name, dim = sample(rng), pick(rng, "mean", *WEIGHTED), pick(rng, *DIMS)
    weights, keywords = weights_for(rng, data), keywords_for(rng, name)
    return lambda: getattr(data.weighted(weights), name)(dim, **keywords)


def coarsen(rng):
    data, name = sample(rng).drop_vars("name"), pick(rng, *NAMES)
    windows = pick(rng, {"time": 12}, {"time": 5}, {"y": 2, "time": 4}, {"y": 2, "x": 2})
    rules = {"boundary": pick(rng, "exact", "trim", "pad"), "side": pick(rng, "left", "right")}
    keywords = keywords_for(rng, name) | counts_for(rng, name)
    return lambda: getattr(data.coarsen(windows, **rules), name)(**keywords)


def pair(rng):
    a, name = sample(rng, False), pick(rng, "cov", "corr")
    b = sample(rng, False).assign_coords(a.coords).isel(pick(rng, {}, {"x": 0, "y": 1}))
    b = pick(rng, b, b, b.compute(), b.isel(time=slice(5, None)), b.assign_attrs(units="mm"))
    keywords = some(rng, weights=[weights_for(rng, a)], **({"ddof": (0,)} if name == "cov" else {}))
    dim = pick(rng, "time", "time", ["x", "time"], None)
    return lambda: getattr(xr, name)(a, b, dim, **keywords)


def dot(rng):
    data = sample(rng, False)
    weights, keywords = weights_for(rng, data), some(rng, dim=DIMS)
    return lambda: pick(np.random.default_rng(len(keywords)), xr.dot, xr.DataArray.dot)(
        data, weights, **keywords
    )


@pytest.mark.parametrize("seed", range(15))
@pytest.mark.parametrize("draw", [reduction, position, quantile, weighted, coarsen, pair, dot])
def test_random_calls_give_what_xarray_gives(draw, seed):
    compare(draw(np.random.default_rng(seed)))


# The client stays open from here on.
@pytest.fixture(scope="module")
def client():
    with connected(2) as client:
        yield client


@pytest.mark.parametrize("name", SCRIPTS)
def test_scripts_on_resident_chunks_take_no_task(client, name):
    assert_script_is_direct(name)
