"""Where training runs: on one device, or data-parallel on a mesh across devices and hosts."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxscvi.support import device, processes


class Placement:
    """The weights are on every device, and each device takes some columns of a minibatch."""

    def __init__(self, devices: Any = None) -> None:
        devices = list(devices.devices.flat) if isinstance(devices, Mesh) else devices
        kinds = {*map(type, devices)} if isinstance(devices, Sequence) else None
        if devices is not None and kinds != {type(jax.devices()[0])}:
            raise TypeError(f"devices must be a number, a mesh or from jax.devices(): {devices!r}.")
        chosen: Any = sorted(devices or [device.current()], key=lambda d: (d.process_index, d.id))
        hosts, sizes = np.unique([d.process_index for d in chosen], return_counts=True)
        local = list(hosts) == [jax.process_index()]
        if not local and (len(hosts) != jax.process_count() or len(set(sizes)) > 1):
            raise ValueError("devices must be this process's own, or as many from every process.")
        self.platform = chosen[0].platform
        self.n_devices, self.n_processes = len(chosen), len(hosts)
        self.whole = self.by_column = None
        if devices is not None:
            mesh = Mesh(np.array(chosen), "cells", axis_types=(jax.sharding.AxisType.Auto,))
            self.whole = NamedSharding(mesh, PartitionSpec())
            self.by_column = NamedSharding(mesh, PartitionSpec(None, "cells"))

    def own_share(self, n: int) -> slice:
        """The part of `n` columns that falls to this process."""
        return processes.own_share(n) if self.n_processes > 1 else slice(0, n)

    def replicate(self, tree: Any) -> Any:
        """Put arrays that every process holds on every device."""
        return _place(self.whole, tree)

    def split(self, tree: Any) -> Any:
        """Spread this process's columns, of shape (steps, cells, ...), over its devices."""
        return _place(self.by_column, tree)

    def bring_back(self, tree: Any) -> Any:
        """Replicated arrays, as ordinary ones of this process."""
        return tree if self.whole is None else jax.device_put(jax.device_get(tree))


def _place(sharding: NamedSharding | None, tree: Any) -> Any:
    if sharding is None:
        return jax.device_put(tree)
    place = jax.make_array_from_process_local_data
    return jax.tree.map(lambda x: place(sharding, np.asarray(x)), tree)
