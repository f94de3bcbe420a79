"""Compiling whole programs: with the options that suit the platform, and on any mesh."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

_CPU_OPTIONS = {
    # YNNPACK is quick at matrix products, but slow at the step's sums. In jaxlib 0.10.2 it also
    # gets some large sums wrong (jax issue 39103), so every program here is compiled this way.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    "xla_cpu_prefer_vector_width": 512,
    "xla_backend_optimization_level": 1,  # Higher levels compile for longer, to no gain.
}
# For a program that runs once, compiling is all of the time.
_RUN_ONCE = {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False}


@functools.cache
def _is_known(option: str, value: Any) -> bool:
    """XLA renames and drops its options from time to time."""
    try:
        jax.jit(lambda: (), compiler_options={option: value}).lower().compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True


@functools.cache
def tuned(
    function: Callable[..., Any], platform: str, runs_once: bool = False, **jit_options: Any
) -> Callable[..., Any]:
    """``jax.jit(function, **jit_options)``, with the compiler options that suit `platform`."""
    wanted = _CPU_OPTIONS | (_RUN_ONCE if runs_once else {}) if platform == "cpu" else {}
    options = {option: value for option, value in wanted.items() if _is_known(option, value)}
    return jax.jit(function, compiler_options=options or None, **jit_options)


class Program:
    """A jitted `function` that is `tuned` whenever it is not part of a larger program.

    `jit` itself refuses compiler options there. `prepare` checks the arguments on the host first,
    and `static` names those that are no arrays. One that `runs_once` is compiled in haste.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        prepare: Callable[..., tuple] | None = None,
        static: tuple[str, ...] = (),
        runs_once: bool = False,
    ) -> None:
        functools.update_wrapper(self, function)
        self._function, self._prepare = function, prepare
        self._options: dict[str, Any] = {"runs_once": runs_once, "static_argnames": static}
        self._nested = jax.jit(function, static_argnames=static)
        self.lower, self.trace = self._nested.lower, self._nested.trace  # For `jax.export`.

    def __call__(self, *positional: Any, **named: Any) -> Any:
        if self._prepare:
            positional, named = self._prepare(*positional, **named), {}
        # Inside `jit`, even a new constant is a tracer.
        leaves = [*jax.tree.leaves((positional, named)), jax.device_put(0.0)]
        if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            return self._nested(*positional, **named)
        first = next(leaf for leaf in leaves if isinstance(leaf, jax.Array))
        platform = next(iter(first.devices())).platform
        return tuned(self._function, platform, **self._options)(*positional, **named)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("_nested"), name)


def partitioned_by_compiler(function: Callable[..., Any], *arguments: Any) -> Any:
    """``function(*arguments)``, with results on every device of the arguments' mesh, if any.

    On the explicit axes that `jax.make_mesh` gives, each lookup would have to state its sharding.
    """
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(arguments))
    if (mesh := next((mesh for mesh in meshes if mesh.explicit_axes), None)) is None:
        return function(*arguments)
    everywhere = NamedSharding(mesh, PartitionSpec())
    with jax.sharding.use_abstract_mesh(mesh):
        automatic = jax.sharding.auto_axes(axes=mesh.explicit_axes, out_sharding=everywhere)
        return automatic(function)(*arguments)


def varying_axes(tree: Any) -> set[Any]:
    """The axes of a surrounding `shard_map` along which any array of `tree` differs."""
    return {axis for x in jax.tree.leaves(tree) for axis in jax.typeof(x).manual_axis_type.varying}
