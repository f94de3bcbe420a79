"""Where in an AnnData the counts and the covariates are."""

import json
from dataclasses import asdict, dataclass
from typing import Any, Self

from jaxscvi.data.files import Source
from jaxscvi.support.messages import require_choice, some

RECORDED: Any = ...  # The default of an argument that `setup_anndata` may have set.
_UNS_KEY = "jaxscvi_setup"


@dataclass
class Fields:
    """The arguments of `setup_anndata`."""

    layer: str | None = None
    batch_key: str | None = None
    labels_key: str | None = None
    size_factor_key: str | None = None
    categorical_covariate_keys: Any = ()
    continuous_covariate_keys: Any = ()
    check_counts: bool = True
    unlabeled_category: str = "Unknown"
    extra_categorical_keys: Any = ()
    extra_numeric_keys: Any = ()
    assay_keys: Any = ()  # Those of the numeric keys in which NaN stands for not measured.

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            setattr(self, name, as_list(value) if name.endswith("_keys") else value)
        if both := {*self.extra_categorical_keys} & {*self.extra_numeric_keys}:
            raise ValueError(f"{some(both)} cannot be both categorical and numeric.")
        self.check_counts = bool(self.check_counts)

    def record_in(self, adata: Source) -> None:
        """Keep these fields in ``adata.uns``, as text that any version of anndata can write."""
        adata.uns[_UNS_KEY] = json.dumps(asdict(self))

    @classmethod
    def recorded_in(cls, adata: Source, **given: Any) -> Self:
        """The fields recorded in `adata`, replaced by those of `given` that are not `RECORDED`."""
        for name in given:
            require_choice("argument", name, asdict(cls()))
        recorded = json.loads(adata.uns.get(_UNS_KEY, "{}"))
        return cls(**recorded | {name: x for name, x in given.items() if x is not RECORDED})


def as_list(keys: Any) -> list[str]:
    """None, one key or several, as a list."""
    return [] if keys is None else [keys] if isinstance(keys, str) else list(keys)
