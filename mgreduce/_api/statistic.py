"""What is known of a statistic, and the decorators that declare one."""

import inspect
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar

from mgreduce._api.keyword_help import documented
from mgreduce._api.recipe_types import Data, Recipe
from mgreduce._api.signatures import with_signature_of

_Function = TypeVar("_Function", bound=Callable[..., Any])
# A "value", such as a mean, and an "amount", such as a spread or a sum, both have the data's
# units. But an amount of dates is no date.
Units = Literal["value", "amount", "squared"] | None
_SHARED = ("a", "b", "axis", "keepdims", "split_every", "out", "where", "device", "reproducible")


class Statistic(NamedTuple):
    name: str
    keywords: tuple[str, ...]  # beyond those that every statistic takes
    recipe: Callable[[Data], Recipe]
    skips_nan: bool = False
    units: Units = None
    cell_method: str | None = None  # its name in the CF conventions, if it has one
    irreproducible: str | None = None  # the cases that refuse `reproducible=True`, in words

    def nan_form(self) -> "Statistic":
        return self._replace(name=f"nan{self.name}", skips_nan=True)


OF_ONE_ARRAY: dict[str, Statistic] = {}
OF_TWO_ARRAYS: dict[str, Statistic] = {}


def statistic(recipe: Callable[[Data], Recipe], **facts: Any) -> Callable[[_Function], _Function]:
    """Declares a function as a public statistic. `facts` are further fields of `Statistic`."""

    def declare(function: _Function) -> _Function:
        name, parameters = function.__name__, inspect.signature(function).parameters
        keywords = tuple(keyword for keyword in parameters if keyword not in _SHARED)
        table = OF_TWO_ARRAYS if "b" in parameters else OF_ONE_ARRAY
        table[name] = Statistic(name, keywords, recipe, **facts)
        function.__doc__ = documented(function)
        return function

    return declare


def nan_form_of(plain: _Function) -> Callable[[Callable[..., Any]], _Function]:
    """Declares a function as the form of `plain` that skips NaN, and gives it its signature."""
    table = OF_ONE_ARRAY if plain.__name__ in OF_ONE_ARRAY else OF_TWO_ARRAYS
    facts = table[plain.__name__].nan_form()._asdict()
    del facts["name"], facts["keywords"]
    return lambda function: statistic(**facts)(with_signature_of(plain)(function))
