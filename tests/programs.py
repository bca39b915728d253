"""Random programs in plain dask.array, which NumPy can run too."""

import dask
import dask.array as da
import numpy as np

_STEPS = ["{a} + 1", "-{a}", "abs({a}) * 0.5", "{a}.T", "{a}[::-1]", "np.sqrt(abs({a}))"]
_STEPS += ["{a} * np.arange({a}.shape[-1])", "np.cumsum({a}, axis=0)", "{a}.astype('f8')"]
_PAIRS = ["{a} - {b}", "np.maximum({a}, {b})", "{a} / (abs({b}) + 1)", "({a} - {b}) * 0.25 + {b}"]
_REDUCTIONS = ["{a}.sum({how})", "{a}.mean({how})", "np.std({a}, {how})", "np.amax({a}, {how})"]
_REDUCTIONS += ["np.nanmin({a}, {how})", "np.nanvar({a}, {how})"]


class Program:
    def __init__(self, seed):
        self._random = random = np.random.default_rng(seed)
        shape = tuple(random.integers(2, 7, random.integers(1, 4)).tolist())
        self._chunks = tuple(random.integers(1, 5, len(shape)).tolist())
        self._sources = {name: random.integers(-9, 10, shape).astype("f8") for name in "uv"}
        self.values, self.lines = dict(self._sources), []
        for _ in range(random.integers(3, 9)):
            self._grow()
        made = list(self.values)[2:]
        self._wanted = [made[-1], *[name for name in made[:-1] if random.random() < 0.3]]

    def check(self, put, running):
        """`put(values, chunks)` makes each source, and the program runs inside `running()`."""
        sources = {name: put(values, self._chunks) for name, values in self._sources.items()}
        on_host = {
            name: da.from_array(a, sources[name].chunks) for name, a in self._sources.items()
        }
        theirs = self._run(on_host, lambda array: array)
        with running():
            ours = self._run(sources, lambda array: array.persist())
            found = [*dask.compute(*ours), *[a.compute() for a in dask.persist(*ours)]]
        story = "\n".join(self.lines)
        assert [(a.dtype, a.chunks) for a in ours] == [(a.dtype, a.chunks) for a in theirs], story
        for name, value in zip(self._wanted * 2, found, strict=True):
            value = value.get() if hasattr(value, "get") else value
            np.testing.assert_allclose(
                value, self.values[name], 1e-9, 1e-7, err_msg=story, strict=True
            )

    def _run(self, sources, kept):
        names = {"np": np, "kept": kept, **sources}
        exec("\n".join(self.lines), names)
        return [names[name] for name in self._wanted]

    def _one_of(self, options):
        return options[self._random.integers(len(options))]

    def _grow(self):
        shaped = [name for name, value in self.values.items() if value.ndim]
        a, chance = self._one_of(shaped[-3:]), self._random.random()
        shape = self.values[a].shape
        if chance < 0.25:
            self._add(self._one_of(_STEPS).format(a=a))
            return
        if chance < 0.4:
            b = self._one_of([name for name in shaped if self.values[name].shape == shape])
        else:
            axes = tuple(n for n in range(len(shape)) if self._random.random() < 0.6) or None
            how = f"axis={axes}, keepdims={axes is not None}"
            b = self._add(self._one_of(_REDUCTIONS).format(a=a, how=how))
        if chance < 0.85:
            self._add(self._one_of(_PAIRS).format(a=a, b=b))

    def _add(self, text):
        name = f"x{len(self.lines)}"
        self.values[name] = np.asarray(eval(text, {"np": np}, self.values))
        self.lines.append(
            f"{name} = kept({text})" if self._random.random() < 0.2 else f"{name} = {text}"
        )
        return name
