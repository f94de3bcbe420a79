"""Checks of arguments, and phrases that error messages share."""

import difflib
import functools
import inspect
import numbers
from collections.abc import Callable, Hashable, Iterable
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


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
        raise ValueError(
            f"{name} must be a number in {ends[0]}{low}, {high}{ends[1]}, not {value!r}."
        )


def _is_truth_value(value: Any) -> bool:
    return isinstance(value, Hashable) and value in (True, False)


def suggesting_keywords(function: Callable[P, R]) -> Callable[P, R]:
    """Raise `TypeError` for a mistyped keyword, and for a flag given anything but a truth value.

    Any text counts as true, so ``save(folder, "prefix_")`` would otherwise overwrite.
    """
    parameters = inspect.signature(function).parameters
    known = [name for name in parameters if name not in ("self", "cls")]
    flags = {name for name in known if isinstance(parameters[name].default, bool)}

    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> R:
        for name, value in (*zip(parameters, args, strict=False), *kwargs.items()):
            if name not in parameters:
                raise TypeError(not_found(f"argument of {function.__qualname__}:", name, known))
            if name in flags and not (value is None or _is_truth_value(value)):
                raise TypeError(
                    f"The argument {name} of {function.__qualname__} must be True or False, not "
                    f"{value!r}. Its arguments are, in order: {', '.join(known)}."
                )
        return function(*args, **kwargs)

    return checked
