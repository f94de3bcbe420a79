"""Checks of arguments, and phrases that error messages share."""

import difflib
import inspect
import logging
import numbers
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

logger = logging.getLogger("jaxscvi")
in_command = ContextVar("in_command", default=False)


def spelled(in_python: str, on_command_line: str) -> str:
    """Advice in the terms of the interface that is in use."""
    return on_command_line if in_command.get() else in_python


def slot(name: str, key: Any = None) -> str:
    """A place in the data, such as ``adata.obs['batch']``. The command has no `adata`."""
    return spelled("adata.", "") + name + ("" if key is None else f"[{key!r}]")


def some(names: Iterable[Any], most: int = 5) -> str:
    """Quote the first few of `names`, and count the rest."""
    quoted = [repr(str(name)) for name in names]
    rest = f" and {len(quoted) - most:,} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest


def not_found(what: str, name: Any, choices: Iterable[Any]) -> str:
    """Say that `name` is not among `choices`, and which of them are close."""
    by_lower_case = {str(choice).lower(): choice for choice in choices}
    close = difflib.get_close_matches(str(name).lower(), by_lower_case)
    if close:
        return f"Unknown {what} {name!r}. Did you mean {some(by_lower_case[c] for c in close)}?"
    return f"Unknown {what} {name!r}. Available: {some(by_lower_case.values(), 12) or 'none'}."


def require_choice(what: str, name: Any, choices: Iterable[Any]) -> None:
    """Raise `ValueError` unless `name` is one of `choices`."""
    choices = list(choices)
    if name not in choices:
        raise ValueError(not_found(what, name, choices))


def require_whole(name: str, value: Any, least: int = 1) -> None:
    """Raise `ValueError` unless `value` is a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def require_between(name: str, value: Any, low: float, high: float, ends: str = "()") -> None:
    """Raise `ValueError` unless `value` lies in an interval, whose `ends` are such as "[)"."""
    closed = [end for end, mark in zip((low, high), ends, strict=True) if mark in "[]"]
    if not isinstance(value, numbers.Real) or not (low < float(value) < high or value in closed):
        interval = f"{ends[0]}{low}, {high}{ends[1]}"
        raise ValueError(f"{name} must be a number in {interval}, not {value!r}.")


def those_named_by(function: Callable[..., Any], /, **offered: Any) -> dict[str, Any]:
    """The `offered` keywords that `function` has a parameter for."""
    return {name: offered[name] for name in inspect.signature(function).parameters & offered.keys()}
