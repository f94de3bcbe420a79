"""The settings of the optimiser and the loss that scvi-tools takes as `plan_kwargs`."""

import math
from dataclasses import dataclass

from jaxscvi.core.parts.label_prior import CLASSIFICATION_WEIGHT
from jaxscvi.core.recipe import PEAK_LEARNING_RATE
from jaxscvi.support.messages import require_between, require_choice, require_whole
from jaxscvi.train.history import METRICS, Patience


@dataclass(frozen=True)
class Tuning:
    """Changes to the default recipe. `train` takes each as a keyword, or in `plan_kwargs`.

    Parameters
    ----------
    lr
        The peak of the learning rate. A lower one makes the run longer, up to `max_epochs`.
    weight_decay, eps
        AdamW's, in place of the recipe's.
    gradient_clip_val
        The norm that a longer gradient is scaled down to.
    reduce_lr_on_plateau, lr_factor, lr_min
        Multiply the rate by `lr_factor` at each plateau, down to `lr_min`.
    lr_scheduler_metric, lr_patience, lr_threshold
        A plateau is over `lr_patience` checks in which that loss does not fall by `lr_threshold`.
    min_kl_weight, max_kl_weight
        The KL weight at the start of the warm-up, and after it.
    classification_ratio
        The weight of scANVI's classifier in the loss.
    n_samples_per_label
        If given, each of scANVI's labels counts alike, as if that many cells were drawn from each.

    Examples
    --------
    >>> import jaxscvi
    >>> model = jaxscvi.SCVI(jaxscvi.datasets.simulate(), batch_key="batch")
    >>> model.train(max_epochs=5, lr=1e-3, weight_decay=0.1)
    >>> len(model.history["elbo_train"])
    5
    """

    lr: float = PEAK_LEARNING_RATE
    weight_decay: float | None = None
    eps: float | None = None
    gradient_clip_val: float | None = None
    reduce_lr_on_plateau: bool = False
    lr_factor: float = 0.6
    lr_min: float = 0.0
    lr_scheduler_metric: str = "elbo_validation"
    lr_patience: int = 30
    lr_threshold: float = 0.0
    min_kl_weight: float = 0.0
    max_kl_weight: float = 1.0
    classification_ratio: float = CLASSIFICATION_WEIGHT
    n_samples_per_label: int | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            is_unset = value is None and getattr(Tuning, name) is None
            if name not in ("reduce_lr_on_plateau", "lr_scheduler_metric") and not is_unset:
                require_between(name, value, 0, math.inf, "[)")
        require_between("lr_factor", self.lr_factor, 0, 1)
        require_between("min_kl_weight", self.min_kl_weight, 0, self.max_kl_weight, "[]")
        require_whole("lr_patience", self.lr_patience, 0)
        require_choice("lr_scheduler_metric", self.lr_scheduler_metric, METRICS)

    @property
    def optimizer_settings(self) -> dict[str, float]:
        """Those for `recipe.adjusted`."""
        decay = {} if self.weight_decay is None else {"decay": self.weight_decay, "head_share": 1}
        return {"peak_rate": self.lr} | decay | ({"epsilon": self.eps} if self.eps else {})

    @property
    def changes_optimizer(self) -> bool:
        """Whether any of the default optimiser's settings is changed."""
        is_same = self.optimizer_settings == Tuning().optimizer_settings
        return bool(not is_same or self.gradient_clip_val or self.reduce_lr_on_plateau)

    @property
    def plateau(self) -> Patience | None:
        """What runs out at each plateau, if they are watched for."""
        patience = Patience(self.lr_scheduler_metric, self.lr_patience + 1, self.lr_threshold)
        return patience if self.reduce_lr_on_plateau else None

    def rate_after(self, n_plateaus: int) -> float:
        """The peak of the learning rate."""
        return max(self.lr * self.lr_factor**n_plateaus, min(self.lr, self.lr_min))
