"""Checks of arguments, and phrases that error messages share."""

import difflib
import functools
import inspect
import logging
import numbers
from collections.abc import Callable, Hashable, Iterable
from contextvars import ContextVar
from typing import Any, TypeVar

logger = logging.getLogger("jaxscvi")
in_command = ContextVar("in_command", default=False)
Class = TypeVar("Class", bound=type)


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


def checking_arguments(cls: Class, passes_on_to: type | None = None) -> Class:
    """Make the public methods refuse a mistyped keyword, and a flag that is no truth value.

    Any text counts as true, so ``save(folder, "prefix_")`` would otherwise overwrite. A method's
    further keywords are those of the method of the same name in `passes_on_to`.
    """
    for name, member in list(vars(cls).items()):
        function = getattr(member, "__func__", member)
        if inspect.isfunction(function) and (name == "__init__" or not name.startswith("_")):
            checked = _checked(function, passes_on_to and getattr(passes_on_to, name, None))
            setattr(cls, name, checked if function is member else classmethod(checked))
    return cls


def _checked(function: Callable[..., Any], further: Any) -> Callable[..., Any]:
    parameters = list(inspect.signature(function).parameters.values())[1:]
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    if takes_any and further:
        parameters[-1:] = list(inspect.signature(further).parameters.values())[1:]
    defaults = {parameter.name: parameter.default for parameter in parameters}

    @functools.wraps(function)
    def checked(owner: Any, *args: Any, **kwargs: Any) -> Any:
        called = (owner if isinstance(owner, type) else type(owner)).__name__
        called += "" if function.__name__ == "__init__" else f".{function.__name__}"
        for name, value in (*zip(defaults, args, strict=False), *kwargs.items()):
            if name not in defaults and (further or not takes_any):
                raise TypeError(not_found(f"argument of {called}:", name, defaults))
            is_truth_value = isinstance(value, Hashable) and value in (True, False, None)
            if isinstance(defaults.get(name), bool) and not is_truth_value:
                raise TypeError(
                    f"The argument {name} of {called} must be True or False, not {value!r}. Its "
                    f"arguments are, in order: {', '.join(defaults)}."
                )
        try:
            inspect.signature(function).bind(owner, *args, **kwargs)
        except TypeError as error:  # Python's own would name the class that defines the method.
            raise TypeError(f"{called}: {error}.") from None
        return function(owner, *args, **kwargs)

    return checked
