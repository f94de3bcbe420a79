"""Running a function of the core over many cells, in chunks of one size."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, pairwise
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxscvi import core
from jaxscvi.compiler.programs import Program
from jaxscvi.data.dataset import Dataset
from jaxscvi.support import device, progress

_ADVICE = "Get it in chunks, with indices= or gene_list=, or use write_normalized_expression."


class Evaluator(NamedTuple):
    """A model, and the rows of a data set to run it on."""

    vae: core.VAE
    variables: core.Variables
    data: Dataset
    rows: np.ndarray

    @property
    def covariates(self) -> core.Cells:
        """The covariates of the `rows`."""
        return self.data.covariates.take(self.rows)

    @property
    def totals(self) -> np.ndarray:
        """The total count of each of the `rows`."""
        return self.data.totals[self.rows]

    @property
    def names(self) -> Any:
        """The cell name of each of the `rows`."""
        return self.data.names[self.rows]

    def on(self, rows: np.ndarray) -> "Evaluator":
        """The same model, on other rows of the same data."""
        return self._replace(rows=rows)

    def encoded(self, posterior: core.Posterior | None = None) -> "Evaluator":
        """The rows as their `posterior` alone, by default the encoder's."""
        data = self.data.minified(self.rows, posterior or self.collect(core.encode))
        return self._replace(data=data, rows=np.arange(len(data)))

    def under(self, batches: tuple[int, ...] | None) -> list["Evaluator"]:
        """The rows, encoded in their own batches, to decode under each of these; or else itself."""
        if batches is None:
            return [self]
        encoded = self.encoded()
        data, cells = encoded.data, encoded.data.covariates
        each = (cells._replace(batch=np.full_like(cells.batch, code)) for code in batches)
        return [encoded._replace(data=replace(data, covariates=moved)) for moved in each]

    def chunks(
        self, function: Callable[..., Any], key: Any = None, **options: Any
    ) -> Iterator[tuple[slice, Any]]:
        """Yield a slice of `rows` and ``function(vae, variables, [key,] cells, **options)`` on it.

        The last chunk is padded, so a function compiles once whatever the number of cells. Each
        cell's key comes from its row, so its draws do not depend on which others are asked for.
        """
        task = function.__name__.strip("_").replace("_", " ").capitalize()
        # The host prepares the next chunk while the device works on this one.
        started: Any = pairwise(chain(self._start_chunks(function, key, options), [None]))
        return progress.shown(task, len(self.rows), (_fetched(*chunk) for chunk, _ in started))

    def _start_chunks(self, function: Any, key: Any, options: dict) -> Iterator[Any]:
        arrays = {name: x for name, x in options.items() if isinstance(x, np.ndarray)}
        settings = tuple(item for item in options.items() if item[0] not in arrays)
        size = self._chunk_size(options.get("n_samples") or 1, len(arrays.get("genes", ())))
        variables = jax.device_put(self.variables)
        apply = partial(_apply, function, settings, self.vae, variables, arrays, key)
        for block, counts in self.data.blocks(self.rows):
            for start in range(0, counts.shape[0], size):
                within = np.arange(start, min(start + size, counts.shape[0]))
                padded = np.resize(within, size)
                rows = self.rows[block][padded]
                cells = self.data.dense(rows, counts[padded])
                place = slice(block.start + start, block.start + start + len(within))
                yield place, apply(self.data.positions(rows), cells)

    def _chunk_size(self, n_samples: int, n_genes_kept: int) -> int:
        """Small for many draws, so that a few cells cost little and their draws fit in memory."""
        entries, most = (2**20, 256) if device.current().platform == "cpu" else (2**25, 8192)
        size = np.clip(entries // (self.vae.config.n_genes * min(n_samples, 32)), 8, most)
        return int(np.clip(8 * entries // max(1, n_samples * n_genes_kept), 1, size))

    def collect(
        self, function: Callable[..., Any], key: Any = None, select: Any = np.s_[:], **options: Any
    ) -> Any:
        """Join the `chunks`, each indexed by `select`, into NumPy arrays with a row per cell."""
        joined = None
        for place, chunk in self.chunks(function, key, **options):
            leaves, structure = jax.tree.flatten(jax.tree.map(lambda x: x[select], chunk))
            if joined is None:
                shape = (len(self.rows), *leaves[0].shape[1:])
                device.require_memory(shape, leaves[0].itemsize * len(leaves), _ADVICE)
                joined = [np.empty((shape[0], *x.shape[1:]), x.dtype) for x in leaves]
            for whole, leaf in zip(joined, leaves, strict=True):
                whole[place] = leaf
        return jax.tree.unflatten(structure, joined or [])

    def draws(
        self,
        function: Callable[..., Any],
        key: Any,
        genes: np.ndarray,
        n_samples: int,
        **options: Any,
    ) -> np.ndarray:
        """`collect` for a function that keeps each of its draws, of these `genes` alone."""
        device.require_memory((len(self.rows), len(genes), n_samples), 4, _ADVICE)
        return self.collect(function, key, genes=genes, n_samples=n_samples, **options)

    def cells(self) -> core.Cells:
        """The rows as the core takes them, with dense counts."""
        shape = (len(self.rows), self.vae.config.n_genes)
        device.require_memory(shape, 4, "Get it in chunks, with indices=.")
        return self.data.dense(self.rows)


def _fetched(place: slice, padded: Any) -> tuple[slice, Any]:
    return place, jax.tree.map(lambda x: np.asarray(x)[: place.stop - place.start], padded)


@partial(Program, static=("function", "settings", "vae"))
# An accelerator's default keeps three digits of a product, and outputs promise four.
@jax.default_matmul_precision("highest")
def _apply(
    function: Any,
    settings: tuple,
    vae: core.VAE,
    variables: Any,
    arrays: dict,
    key: Any,
    rows: Any,
    cells: Any,
) -> Any:
    function = partial(function, vae, variables, **dict(settings), **arrays)
    if key is None:
        return function(cells)

    def one_cell(row: jax.Array, cell: core.Cells) -> Any:
        result = function(jax.random.fold_in(key, row), cell.take(None))
        return jax.tree.map(lambda x: x[0], result)

    return jax.vmap(one_cell)(rows, cells)
