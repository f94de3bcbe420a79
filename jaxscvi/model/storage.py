"""Saving and loading a model, and making its data small."""

from collections.abc import Callable, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self
from urllib.request import urlretrieve

import anndata
import flax.linen as nn
import numpy as np

from jaxscvi import core
from jaxscvi.data import minified, writing
from jaxscvi.data.files import Data, paths_of
from jaxscvi.model.arguments import checking_arguments
from jaxscvi.model.state import State
from jaxscvi.saving import manifest, saved_model
from jaxscvi.support import drafts
from jaxscvi.support.messages import not_found, require_choice, those_named_by


@checking_arguments
class Storage(State):
    """`save`, `load` and `minify_adata`."""

    def save(
        self,
        dir_path: str | PathLike[str],
        overwrite: bool = False,
        *,
        prefix: str | None = None,
        save_anndata: bool = False,
        compression: str | None = None,
        compression_opts: Any = None,
    ) -> None:
        """Write the model into a folder. Other files there are never touched.

        Parameters
        ----------
        overwrite
            Whether to replace an earlier model, and with `save_anndata` its data.
        prefix
            The start of the files' names, so that models can share a folder.
        save_anndata
            Also write `adata`, as "adata.h5ad", for `load` to find.
        compression, compression_opts
            Of that file, as in `AnnData.write_h5ad`.
        """
        self._require_weights()
        write_data = None
        if save_anndata:
            if paths_of(self._require_data().source):
                raise ValueError("The data are on disk already. Pass their paths to load instead.")
            self._require_data().current(self.contents)  # It raises if the counts have changed.
            options = {"compression": compression, "compression_opts": compression_opts}
            write_data = partial(writing.write_whole, adata=self._source(None), **options)
        folder, prefix, own = Path(dir_path).expanduser(), prefix or "", self._attached
        path = (folder / (prefix + saved_model.DATA)).resolve()
        has_data = own is not None and own.saved_at == path
        saved_model.save(folder, self.contents, overwrite, False, prefix, write_data, has_data)
        if save_anndata:
            self._require_data().saved_at = path

    @classmethod
    def load(
        cls,
        dir_path: str | PathLike[str],
        adata: Data | Literal[False] | None = None,
        *,
        prefix: str | None = None,
        backup_url: str | None = None,
        accelerator: str = "auto",
        device: Any = "auto",
        encoder: nn.Module | None = None,
        decoder: nn.Module | None = None,
        prior: nn.Module | None = None,
        likelihood: Callable[..., Any] | None = None,
        posterior: Callable[..., Any] | None = None,
        modalities: Sequence[core.Modality] = (),
    ) -> Self:
        """Open a model that jaxscvi or scvi-tools saved. No code in the folder is run.

        Parameters
        ----------
        dir_path, prefix
            As given to `save`.
        adata
            The data that methods use by default, in place of any that were saved with the model.
            With False, or with neither, pass data to each call.
        backup_url
            Where to download scvi-tools' "model.pt" from, if the folder lacks it.
        accelerator, device
            Where to run: "cpu", "gpu" or "tpu", and the number of one such device.
        encoder, decoder, prior, likelihood, posterior, modalities
            The parts that the model was made with, if any: they are code, so they are not saved.
        """
        parts = those_named_by(core.VAE, **locals())
        folder, prefix = Path(dir_path).expanduser(), prefix or ""
        if backup_url and not (theirs := folder / (prefix + manifest.THEIRS)).exists():
            with drafts.replacing(theirs, overwrite=False) as draft:
                urlretrieve(backup_url, draft)
        model = cls.from_contents(saved_model.load(folder, parts, prefix), None)
        if adata is None and (path := saved_model.data_of(folder, prefix)):
            model.adata = anndata.read_h5ad(path)
            model._require_data().saved_at = path.resolve()
        elif adata is not False:
            model.adata = adata
        return model._placed(accelerator, device)

    @property
    def minified_data_type(self) -> str | None:
        """How the model's data were minified, or None."""
        return minified.type_of(self.adata)

    def minify_adata(
        self,
        minified_data_type: str = minified.WITHOUT_COUNTS,
        use_latent_qzm_key: str = "X_latent_qzm",
        use_latent_qzv_key: str = "X_latent_qzv",
    ) -> None:
        """Replace `adata` by a copy that has each cell's posterior in place of its counts.

        It still gives the embedding, expression and differential expression. Your own AnnData is
        not changed. Keep the copy with ``save(save_anndata=True)``.

        Parameters
        ----------
        minified_data_type
            "latent_posterior_parameters_with_counts" keeps the counts too.
        use_latent_qzm_key, use_latent_qzv_key
            The posterior's mean and variance in `obsm`. They need not be there; if they are, they
            must be this model's.
        """
        types = (minified.WITHOUT_COUNTS, minified.WITH_COUNTS)
        require_choice("minified_data_type", minified_data_type, types)
        evaluator, adata = self._for_outputs(None), self.adata
        has_more = self.vae.modalities or self.vae.config.n_proteins
        if not isinstance(adata, anndata.AnnData) or self.vae.posterior or has_more:
            raise ValueError("Minifying needs an AnnData, a normal posterior, and RNA alone.")
        if minified_data_type == minified.WITH_COUNTS:
            evaluator.data.require_counts(minified_data_type)
        q = evaluator.collect(core.encode)
        for key, own in ((use_latent_qzm_key, q.z_loc), (use_latent_qzv_key, q.z_scale**2)):
            if key not in (*adata.obsm, "X_latent_qzm", "X_latent_qzv"):
                raise ValueError(not_found("key of obsm:", key, adata.obsm))
            given = np.asarray(adata.obsm.get(key, own))
            if given.shape != own.shape or not np.allclose(given, own, atol=1e-2):
                raise ValueError(
                    f"adata.obsm[{key!r}] is not this model's posterior, as it is now. Delete it, "
                    "or fill it from get_latent_representation(return_dist=True)."
                )
        prefix = self.schema.minified_prefix
        small = minified.make(adata, minified_data_type, prefix, q, evaluator.totals)
        small.uns[minified.MAKER_KEY] = self.contents.fingerprints()[-1]
        self.adata = small
