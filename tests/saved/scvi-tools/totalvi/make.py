"""Trains tiny totalVI models, and records their outputs. Run it with each release of scvi-tools.

Its networks changed in 1.2 and in 1.3.1.
"""

import sys
from pathlib import Path

import numpy as np
import scvi
import torch

HERE = Path(__file__).parent
sys.path.append(str(HERE.parents[2]))
from cite_seq import as_mudata, tiny  # noqa: E402

COVARIATES = {"categorical_covariate_keys": ["site"], "continuous_covariate_keys": ["age"]}
OPTIONS = {"plain": {}}
if scvi.__version__ >= "1.5":
    OPTIONS["deep"] = {"n_layers_decoder": 2, "use_layer_norm": "both", "use_batch_norm": "none"}
    OPTIONS["deep"] |= {"gene_likelihood": "zinb", "gene_dispersion": "gene-batch"}
    OPTIONS["mudata"] = {"use_observed_lib_size": False, "latent_distribution": "ln"}

for name, options in OPTIONS.items():
    scvi.settings.seed, data = 0, tiny()
    if name == "mudata":
        places = {"rna_layer": "rna", "protein_layer": "prot", "batch_key": "rna"}
        scvi.model.TOTALVI.setup_mudata(
            data := as_mudata(data), batch_key="batch", modalities=places
        )
    else:
        fields = COVARIATES if name == "deep" else {}
        scvi.model.TOTALVI.setup_anndata(data, "protein", batch_key="batch", **fields)
    model = scvi.model.TOTALVI(data, n_hidden=6, n_latent=3, **options)
    model.train(25, lr=0.03, batch_size=20, early_stopping=False, reduce_lr_on_plateau=False)
    model.save(folder := HERE / f"{scvi.__version__}-{name}", overwrite=True)

    # With no noise in its draws, its own methods give their values at the posterior's centre.
    draw, torch.distributions.Normal.rsample = torch.distributions.Normal.rsample, lambda q: q.loc
    tensors = next(iter(model._make_data_loader(data, batch_size=60)))
    with torch.no_grad():
        encoded, decoded, losses = model.module.eval()(tensors)
    outputs = {"z": encoded["qz"].loc, "variance": encoded["qz"].variance}
    outputs["genes"], outputs["proteins"] = model.get_normalized_expression(library_size="latent")
    outputs["foreground"] = model.get_protein_foreground_probability()
    outputs["moved"] = model.get_protein_foreground_probability(transform_batch=["a", "b"])
    outputs["background_scale"] = decoded["py_"]["back_beta"]
    outputs["log_likelihood"] = -sum(losses.reconstruction_loss.values())
    torch.distributions.Normal.rsample = draw
    np.savez_compressed(folder / "outputs.npz", **{k: np.asarray(x) for k, x in outputs.items()})
