"""Which cells are compared with which."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxscvi.data.columns import label_of, labels_of, read_labels
from jaxscvi.data.select import cell_positions
from jaxscvi.support.messages import logger, not_found, require_choice, slot


class Comparison(NamedTuple):
    """Two named sides, each a list of group codes."""

    name1: str
    name2: str
    groups1: list[int]
    groups2: list[int]

    def sides(self, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Masks of the entries of `groups` that are on each side."""
        return np.isin(groups, self.groups1), np.isin(groups, self.groups2)

    def __str__(self) -> str:
        return f"{self.name1} vs {self.name2}"


def resolve(
    obs: pd.DataFrame,
    has_counts: np.ndarray,
    groupby: str | None,
    group1: Any,
    group2: Any,
    idx1: Any,
    idx2: Any,
) -> tuple[np.ndarray, list[Comparison]]:
    """Each cell's group code, which is -1 for cells that take no part, and the comparisons."""
    by_label, by_index = groupby is not None, idx1 is not None
    if (
        by_label == by_index
        or (by_label and idx2 is not None)
        or (by_index and not (group1 is group2 is None))
    ):
        raise ValueError(
            "Name the cells either with groupby (and group1, group2), or with idx1 (and idx2)."
        )
    if groupby is not None:
        groups, comparisons = _by_label(obs, has_counts, groupby, group1, group2)
    else:
        groups, comparisons = _by_index(obs, idx1, idx2)
    used = {
        group for comparison in comparisons for group in comparison.groups1 + comparison.groups2
    }
    groups = np.where(has_counts & np.isin(groups, list(used)), groups, -1)
    for comparison in comparisons:
        first, second = comparison.sides(groups)
        _require_two_groups(first, second, f"The groups of {comparison}")
    return groups, comparisons


def _by_label(
    obs: pd.DataFrame, has_counts: np.ndarray, groupby: str, group1: Any, group2: Any
) -> tuple[np.ndarray, list[Comparison]]:
    labels = read_labels(obs, groupby, allow_missing=True)
    if labels.isna().any():
        logger.warning(
            "%d cell(s) have no %r and are left out of every group.", labels.isna().sum(), groupby
        )
    names, place = list(labels.categories), slot("obs", groupby)
    if not names:
        raise ValueError(f"The groups are empty: {place} is missing in all {len(obs):,} cells.")
    declared = [label_of(name) for name in getattr(obs[groupby].dtype, "categories", [])]

    def codes(chosen: Any) -> list[int]:
        for name in (wanted := labels_of(chosen)):
            if name not in names and name in declared:
                raise ValueError(f"The group {name!r} of {place} is empty: it has 0 cells.")
            require_choice(f"group in {place}:", name, names)
        if not wanted:
            raise ValueError("The list of groups is empty.")
        return [names.index(name) for name in dict.fromkeys(wanted)]

    second = None if group2 is None else codes(group2)
    if group1 is None:
        present = {
            names[code]
            for code in np.unique(labels.codes[has_counts])
            if code >= 0 and code not in (second or [])
        }
        group1 = [name for name in declared + names if name in present]
    name2 = "Rest" if second is None else ", ".join(names[code] for code in second)
    return np.asarray(labels.codes), [
        Comparison(
            names[first],
            name2,
            [first],
            second or [code for code in range(len(names)) if code != first],
        )
        for first in codes(group1)
    ]


def _by_index(obs: pd.DataFrame, idx1: Any, idx2: Any) -> tuple[np.ndarray, list[Comparison]]:
    first = _mask(obs, idx1, "idx1")
    second = ~first if idx2 is None else _mask(obs, idx2, "idx2")
    _require_two_groups(first, second, "The groups idx1 and idx2")
    name1 = idx1 if isinstance(idx1, str) else "idx1"
    name2 = idx2 if isinstance(idx2, str) else "Rest" if idx2 is None else "idx2"
    return np.select([first, second], [0, 1], -1), [Comparison(name1, name2, [0], [1])]


def _mask(obs: pd.DataFrame, selection: Any, argument: str) -> np.ndarray:
    if isinstance(selection, str):
        query = selection
        try:
            selection = obs.eval(query, local_dict={}, global_dict={})
        except pd.errors.UndefinedVariableError as error:
            unknown = not_found("column of adata.obs", str(error).split("'")[1], obs.columns)
            raise ValueError(f"In the query {argument}={query!r}: {unknown}") from error
        except SyntaxError:
            selection = None
        if not pd.api.types.is_bool_dtype(selection):
            raise ValueError(
                f"The query {argument}={query!r} must be a condition, as in \"cell_type == 'B'\"."
            )
    positions = cell_positions(selection, obs.index, argument)
    return np.bincount(positions, minlength=len(obs)) > 0


def _require_two_groups(first: np.ndarray, second: np.ndarray, subject: str) -> None:
    sizes = f"they have {first.sum():,} and {second.sum():,} cells"
    if not (first.any() and second.any()):
        raise ValueError(f"{subject} must not be empty, but {sizes} with counts.")
    if (first & second).any():
        raise ValueError(f"{subject} overlap: {sizes}, and {(first & second).sum():,} are in both.")
