"""Checking the keywords of a model's methods, and translating those of scvi-tools."""

import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple, NoReturn, TypeVar

import jax

from jaxscvi.support.messages import not_found
from jaxscvi.support.scvi_tools_names import Only, Renamed, Unpacked, rules_of

Class = TypeVar("Class", bound=type)
Function = TypeVar("Function", bound=Callable[..., Any])


class Lacking(NamedTuple):
    """An attribute that only scvi-tools has. Asking for it gives the `advice`."""

    name: str
    advice: str

    def __get__(self, instance: Any, owner: type) -> NoReturn:
        raise AttributeError(f"jaxscvi's {owner.__name__} has no {self.name}. {self.advice}")


def passing_on_to(receiver: Callable[..., Any]) -> Callable[[Function], Function]:
    """Mark a method whose further keywords are those of `receiver`."""

    def mark(function: Function) -> Function:
        vars(function)["passes_on_to"] = receiver
        return function

    return mark


def checking_arguments(cls: Class) -> Class:
    """Make the public methods refuse a mistyped keyword, and a flag that is no truth value.

    Any text counts as true, so ``save(folder, "prefix_")`` would otherwise overwrite. The methods
    also take scvi-tools' keywords, and run on the model's device.
    """
    for name, member in list(vars(cls).items()):
        function = getattr(member, "__func__", member)
        if inspect.isfunction(function) and (name == "__init__" or not name.startswith("_")):
            checked = _checked(function)
            setattr(cls, name, checked if function is member else classmethod(checked))
    return cls


def defaults_of(function: Callable[..., Any]) -> dict[str, Any]:
    """The default of each argument that a method takes, in order."""
    parameters = inspect.signature(function).parameters.values()
    found = {p.name: p.default for p in parameters if p.kind is not p.VAR_KEYWORD}
    receiver = getattr(function, "passes_on_to", None)
    further = {} if receiver is None else defaults_of(receiver)
    found |= {name: x for name, x in further.items() if name not in found}
    return {name: x for name, x in found.items() if name not in ("self", "cls")}


def translated(called: str, function: Callable[..., Any], keywords: Mapping[str, Any]) -> dict:
    """`keywords` as `function` takes them. `called` is its name in an error."""
    own, found = defaults_of(function), {}
    rules = {name: x for name, x in rules_of(function.__name__).items() if name not in own}
    for name, value in _by_rules(called, keywords, rules):
        if name not in own:
            raise TypeError(not_found(f"argument of {called}:", name, [*own, *rules]))
        if name in found:
            raise TypeError(f"{called} was given {name} twice.")
        found[name] = value
    return found


def _by_rules(called: str, keywords: Mapping[str, Any], rules: dict) -> Iterator[tuple[str, Any]]:
    for name, value in keywords.items():
        match rules.get(name):
            case None:
                yield name, value
            case Renamed(ours, values):
                yield ours, values.get(value, value) if isinstance(value, Hashable) else value
            case Unpacked(further) if value is not None:
                if not isinstance(value, Mapping):
                    raise TypeError(f"The argument {name} of {called} must be a dict: {value!r}.")
                yield from _by_rules(called, value, {**rules, **further})
            case Only(values, advice) if not any((value == x) is True for x in values):
                raise TypeError(f"jaxscvi's {called} does not take {name}={value!r}. {advice}")


def _checked(function: Callable[..., Any]) -> Callable[..., Any]:
    defaults, signature = defaults_of(function), inspect.signature(function)

    @functools.wraps(function)
    def checked(owner: Any, *args: Any, **kwargs: Any) -> Any:
        called = (owner if isinstance(owner, type) else type(owner)).__name__
        called += "" if function.__name__ == "__init__" else f".{function.__name__}"
        kwargs = translated(called, function, kwargs)
        try:
            signature.bind(owner, *args, **kwargs)
        except TypeError as error:  # Python's own would name the class that defines the method.
            raise TypeError(f"{called}: {error}.") from None
        for name, value in (*zip(defaults, args, strict=False), *kwargs.items()):
            is_truth_value = isinstance(value, Hashable) and value in (True, False, None)
            if isinstance(defaults.get(name), bool) and not is_truth_value:
                raise TypeError(
                    f"The argument {name} of {called} must be True or False, not {value!r}. Its "
                    f"arguments are, in order: {', '.join(defaults)}."
                )
        with nullcontext() if owner._device is None else jax.default_device(owner._device):
            return function(owner, *args, **kwargs)

    return checked
