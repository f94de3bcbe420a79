"""Published models, by their name on the Hugging Face hub or from a folder that came from there."""

import json
from functools import cached_property
from os import PathLike
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn, Self

import anndata

from jaxscvi.model import BY_KIND
from jaxscvi.model.arguments import Lacking
from jaxscvi.model.base import BaseModel
from jaxscvi.saving import manifest, saved_model
from jaxscvi.support.scvi_tools_names import no_member

_METADATA = "_scvi_required_metadata.json"
_UPLOAD = "Save the model, and upload its folder with huggingface_hub or your cloud's own tool."


class HubModel:
    """A folder with a model that scvi-tools or jaxscvi saved, and often its minified data.

    Parameters
    ----------
    local_dir
        The folder.
    repo_name
        Its name on the hub, if it came from there.

    Examples
    --------
    >>> import jaxscvi
    >>> model = jaxscvi.SCVI(jaxscvi.datasets.simulate(), batch_key="batch")
    >>> model.train()
    >>> model.save("published", save_anndata=True)
    >>> jaxscvi.hub.HubModel("published").model.get_latent_representation().shape
    (600, 20)
    """

    push_to_huggingface_hub = Lacking("push_to_huggingface_hub", _UPLOAD)
    push_to_s3 = Lacking("push_to_s3", _UPLOAD)
    pull_from_s3 = Lacking("pull_from_s3", "Copy the folder here, and call HubModel(folder).")
    model_card = Lacking("model_card", "It is README.md in local_dir.")
    large_training_adata = Lacking("large_training_adata", "See metadata.training_data_url.")

    def __init__(self, local_dir: str | PathLike[str], repo_name: str | None = None) -> None:
        self.local_dir, self.repo_name = str(Path(local_dir).expanduser()), repo_name
        self._model: BaseModel | None = None

    @classmethod
    def pull_from_huggingface_hub(
        cls,
        repo_name: str,
        cache_dir: str | PathLike[str] | None = None,
        revision: str | None = None,
        pull_anndata: bool = True,
        **options: Any,
    ) -> Self:
        """Download a model, unless it is in the cache. This needs the package `huggingface_hub`.

        Parameters
        ----------
        repo_name, cache_dir, revision, **options
            As for `huggingface_hub.snapshot_download`.
        pull_anndata
            Whether to download its data too.
        """
        try:
            from huggingface_hub import snapshot_download
        except ImportError:
            raise ImportError("The hub needs a package: pip install huggingface_hub") from None
        wanted = [manifest.THEIRS, manifest.MANIFEST, "weights-*.safetensors", _METADATA]
        wanted += ["README.md", *([saved_model.DATA] if pull_anndata else [])]
        options |= {"cache_dir": cache_dir, "revision": revision, "allow_patterns": wanted}
        return cls(str(snapshot_download(repo_name, **options)), repo_name)

    @property
    def metadata(self) -> SimpleNamespace:
        """What scvi-tools recorded, such as `model_cls_name` and `training_data_url`."""
        return SimpleNamespace(**json.loads(Path(self.local_dir, _METADATA).read_bytes()))

    @cached_property
    def adata(self) -> anndata.AnnData | None:
        """The data that came with the model, if any."""
        path = saved_model.data_of(Path(self.local_dir))
        return None if path is None else anndata.read_h5ad(path)

    @property
    def model(self) -> BaseModel:
        """The model, with `adata` attached."""
        return self._model or self.load_model()

    def load_model(
        self, adata: anndata.AnnData | None = None, accelerator: str = "auto", device: Any = "auto"
    ) -> BaseModel:
        """Open the `model`, on other data or another device. No code in the folder is run."""
        contents = saved_model.load(Path(self.local_dir), {})
        kind = BY_KIND[contents.kind]
        self._model = kind.from_contents(contents, self.adata if adata is None else adata)
        return self._model._placed(accelerator, device)

    def __repr__(self) -> str:
        return f"HubModel({self.local_dir!r}, repo_name={self.repo_name!r})"


def __getattr__(name: str) -> NoReturn:
    raise no_member(__name__, name)
