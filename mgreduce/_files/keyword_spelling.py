"""How messages spell the readers' keywords: `var` in Python, and `--var` in a command."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_prefix = ContextVar("prefix", default="")


@contextmanager
def keywords_as_flags() -> Iterator[None]:
    token = _prefix.set("--")
    try:
        yield
    finally:
        _prefix.reset(token)


def spelled(keyword: str) -> str:
    return _prefix.get() + keyword


def switched_on(keyword: str) -> str:
    return spelled(keyword).replace("_", "-") if _prefix.get() else f"{keyword}=True"


def switched_off(keyword: str) -> str:
    return switched_on(f"no_{keyword}") if _prefix.get() else f"{keyword}=False"


def raw_keywords() -> str:
    return f"{spelled('shape')} and {spelled('dtype')}"
