"""Lets a public function have the signature of another, such as `nansum` that of `sum`."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])


def with_signature_of(model: _Function) -> Callable[[Callable[..., Any]], _Function]:
    """A decorator for a function that gets all of `model`'s arguments, defaults too, in a dict.

    Editors, type checkers and `help` show the model's signature, and wrong calls fail as its do.
    """
    signature = inspect.signature(model)
    parameters = signature.parameters.values()
    positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
    names = signature.parameters.keys()

    def decorate(function: Callable[..., Any]) -> _Function:
        @wraps(function)
        def public(*arguments: Any, **keywords: Any) -> Any:
            given = dict(zip(positional, arguments, strict=False), **keywords)
            named = defaults | given
            # `bind` would add a third to a small call, so it only words the error.
            if named.keys() != names or len(given) < len(arguments) + len(keywords):
                try:
                    signature.bind(*arguments, **keywords)
                except TypeError as error:
                    raise TypeError(f"{function.__name__}() {error}") from None
            return function(named)

        vars(public).update(__signature__=signature)
        public.__annotations__ = model.__annotations__
        return cast(_Function, public)

    return decorate
