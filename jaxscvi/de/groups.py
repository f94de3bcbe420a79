"""Which cells are compared with which."""

import warnings
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxscvi.data.columns import label_of, labels_of, read_labels
from jaxscvi.data.select import cell_positions
from jaxscvi.support.messages import logger, not_found, require_choice, slot


class Comparison(NamedTuple):
    """Two named sides, each a list of group codes; and the cell type that they lie `within`."""

    name1: str
    name2: str
    groups1: list[int]
    groups2: list[int]
    within: str | None = None

    def sides(self, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Masks of the entries of `groups` that are on each side."""
        return np.isin(groups, self.groups1), np.isin(groups, self.groups2)

    def __str__(self) -> str:
        return f"{self.name1} vs {self.name2}" + (
            "" if self.within is None else f" in {self.within}"
        )


# Each cell's group code, which is -1 for cells that take no part, and the comparisons.
Grouping = tuple[np.ndarray, list[Comparison]]


def resolve(
    obs: pd.DataFrame,
    has_counts: np.ndarray,
    groupby: str | None,
    groups: tuple,
    indices: tuple,
    may_overlap: bool = False,
) -> Grouping:
    """From the user's two `groups` of the column `groupby`, or else from the two `indices`."""
    (group1, group2), (idx1, idx2) = groups, indices
    by_label, by_index = groupby is not None, idx1 is not None
    stray = idx2 is not None if by_label else not (group1 is group2 is None)
    if by_label == by_index or stray:
        raise ValueError(
            "Name the cells either with groupby (and group1, group2), or with idx1 (and idx2)."
        )
    if groupby is not None:
        codes, comparisons = _by_label(obs, has_counts, groupby, group1, group2)
    else:
        codes, comparisons = _by_index(obs, idx1, idx2)
    used = [group for one in comparisons for group in one.groups1 + one.groups2]
    codes = np.where(has_counts & np.isin(codes, used), codes, -1)
    for comparison in comparisons:
        subject = f"The groups of {comparison}" if by_label else "The groups idx1 and idx2"
        _require_two_groups(*comparison.sides(codes), subject, may_overlap)
    return codes, comparisons


def within_each(grouping: Grouping, obs: pd.DataFrame, key: str) -> Grouping:
    """Each comparison, made again among the cells of each label in the column `key`."""
    (codes, comparisons), labels = grouping, read_labels(obs, key, allow_missing=True)
    n_groups = 1 + max(max(one.groups1 + one.groups2) for one in comparisons)
    level = labels.codes.astype(int)
    codes = np.where((codes >= 0) & (level >= 0), level * n_groups + codes, -1)
    if not len(present := np.unique(level[codes >= 0])):
        raise ValueError(f"{slot('obs', key)} is missing in all the cells of the groups.")
    return codes, [
        one._replace(
            groups1=[i * n_groups + code for code in one.groups1],
            groups2=[i * n_groups + code for code in one.groups2],
            within=labels.categories[i],
        )
        for i in present
        for one in comparisons
    ]


def without_outliers(grouping: Grouping, z: np.ndarray) -> Grouping:
    """Drop the tenth of each group that lies farthest from its robust centre in the embedding."""
    from sklearn.covariance import EllipticEnvelope  # It takes a second to import.

    codes, rng = grouping[0].copy(), np.random.default_rng(0)
    for code, rows in pd.Series(codes).groupby(codes).indices.items():
        if code >= 0 and len(rows) > 2 * z.shape[1]:  # Fewer cells do not show a group's shape.
            with warnings.catch_warnings(action="ignore"):  # Unused dimensions are not a fault.
                envelope = EllipticEnvelope(random_state=0).fit(z[rng.permutation(rows)[:500]])
            distance = envelope.mahalanobis(z[rows])
            codes[rows[distance > np.quantile(distance, 0.9)]] = -1
    return codes, grouping[1]


def _by_label(
    obs: pd.DataFrame, has_counts: np.ndarray, groupby: str, group1: Any, group2: Any
) -> Grouping:
    labels = read_labels(obs, groupby, allow_missing=True)
    if labels.isna().any():
        logger.warning("%d cell(s) have no %r and are in no group.", labels.isna().sum(), groupby)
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
            names[code] for code in np.setdiff1d(labels.codes[has_counts], [-1, *(second or [])])
        }
        group1 = [name for name in declared + names if name in present]
    name2 = "Rest" if second is None else ", ".join(names[code] for code in second)
    rest = {first: [c for c in range(len(names)) if c != first] for first in codes(group1)}
    comparisons = [Comparison(names[c], name2, [c], second or rest[c]) for c in rest]
    return np.asarray(labels.codes), comparisons


def _by_index(obs: pd.DataFrame, idx1: Any, idx2: Any) -> Grouping:
    first = mask_of(obs, idx1, "idx1")
    second = ~first if idx2 is None else mask_of(obs, idx2, "idx2")
    name1 = idx1 if isinstance(idx1, str) else "idx1"
    name2 = idx2 if isinstance(idx2, str) else "Rest" if idx2 is None else "idx2"
    codes = np.select([first & second, first, second], [2, 0, 1], -1)
    return codes, [Comparison(name1, name2, [0, 2], [1, 2])]


def mask_of(obs: pd.DataFrame, selection: Any, argument: str) -> np.ndarray:
    """The cells that a mask, positions, names or a query string pick: shape (cells,)."""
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


def _require_two_groups(
    first: np.ndarray, second: np.ndarray, subject: str, may_overlap: bool
) -> None:
    sizes = f"they have {first.sum():,} and {second.sum():,} cells"
    if not (first.any() and second.any()):
        raise ValueError(f"{subject} must not be empty, but {sizes} with counts.")
    if (first & second).any() and not may_overlap:
        raise ValueError(f"{subject} overlap: {sizes}, and {(first & second).sum():,} are in both.")
