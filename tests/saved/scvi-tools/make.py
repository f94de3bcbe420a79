"""Trains tiny models with scvi-tools, and records their outputs. Run it where that is installed.

A model whose folder exists is kept, with its outputs.
"""

import sys
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import scvi
import torch

HERE = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent
COVARIATES = {"categorical_covariate_keys": ["site", "kit"], "continuous_covariate_keys": ["age"]}
BATCH = {"batch_key": "batch"}
LAYER_NORM = {"use_layer_norm": "both", "use_batch_norm": "none"}
SCVI = {
    "no_batch": ({}, {"log_variational": False}),
    "deep": (
        BATCH | COVARIATES | {"layer": "counts"},
        {"n_layers": 2, "encode_covariates": True, "dispersion": "gene-batch"},
    ),
    "poisson": (
        BATCH | COVARIATES,
        {"n_layers": 2, "gene_likelihood": "poisson", "deeply_inject_covariates": False},
    ),
    "latent_library": (
        BATCH,
        {"n_layers": 2, "use_observed_lib_size": False, "encode_covariates": True}
        | {"use_layer_norm": "encoder", "gene_likelihood": "nb"},
    ),
    "by_label": (
        BATCH | {"labels_key": "kind"},
        {"dispersion": "gene-label", "latent_distribution": "ln"},
    ),
    "embedding": (
        BATCH | COVARIATES,
        {"batch_representation": "embedding", "batch_embedding_kwargs": {"embedding_dim": 2}}
        | {"n_layers": 2, "encode_covariates": True, "dispersion": "gene-cell"},
    ),
    "normal": (BATCH | {"size_factor_key": "size"}, {"gene_likelihood": "normal"}),
    "many_levels": (
        BATCH | {"categorical_covariate_keys": ["site", "well"]},
        {"var_activation": torch.nn.Softplus(), "use_observed_lib_size": False},
    ),
}
SCANVI = {
    "scanvi": (BATCH, {"n_layers": 2, "encode_covariates": True, **LAYER_NORM}),
    "scanvi_linear": (BATCH, {"linear_classifier": True}),
    "scanvi_minified": (
        BATCH,
        {"n_layers": 2, "deeply_inject_covariates": False, "encode_covariates": True}
        | {"classifier_parameters": {"n_layers": 1, "n_hidden": 4}},
    ),
}

rng = np.random.default_rng(0)
kind = rng.integers(3, size=60)
counts = rng.poisson(rng.lognormal(0.5, 1, (3, 12))[kind]).astype(np.float32)
obs = pd.DataFrame(
    {
        "batch": pd.Categorical(rng.choice([30, 2, 10], 60), [30, 2, 10]),
        "site": rng.choice(["north", "south"], 60),
        "kit": "v3",
        "age": rng.normal(3, 1, 60),
        "kind": np.where(rng.random(60) < 0.2, "Unknown", np.array(["T", "B", "NK"])[kind]),
    },
    index=[f"cell{i}" for i in range(60)],
)
obs["size"], obs["well"] = rng.uniform(0.5, 2, 60), np.arange(60)
genes = pd.DataFrame(index=[f"gene{i}" for i in range(12)])
adata = anndata.AnnData(counts, obs, genes, layers={"counts": counts})
recorded = dict(np.load(HERE / "outputs.npz")) if (HERE / "outputs.npz").exists() else {}
recorded |= {"counts": counts} | {f"obs/{k}": np.array(v.tolist()) for k, v in obs.items()}

for name, (fields, options) in (SCVI | SCANVI).items():
    if (HERE / name).exists():
        continue
    scvi.settings.seed = 0
    model_class = scvi.model.SCVI if name in SCVI else scvi.model.SCANVI
    labels = {} if name in SCVI else {"labels_key": "kind", "unlabeled_category": "Unknown"}
    model_class.setup_anndata(adata, **fields, **labels)
    model = model_class(adata, n_hidden=6, n_latent=3, **options)
    sizes = {"train_size": 0.7, "validation_size": 0.2} if "minified" in name else {"train_size": 1}
    model.train(25, batch_size=20, **sizes, plan_kwargs={"lr": 0.03})
    model.save(HERE / name, overwrite=True)

    module, tensors = model.module, next(iter(model._make_data_loader(adata, batch_size=60)))
    with torch.no_grad():
        found = module.inference(**module._get_inference_input(tensors))
        centre = found | {"z": module.z_encoder.z_transformation(found["qz"].loc)}
        outputs = {"z": found["qz"].loc, "variance": found["qz"].variance}
        if found["ql"] is not None:
            centre["library"] = found["ql"].loc
        px = module.generative(**module._get_generative_input(tensors, centre))["px"]
        outputs |= {"mean": px.mean if name in ("poisson", "normal") else px.mu}
        if name == "embedding":  # Its theta grows too large for torch's log_prob in float32.
            px = type(px)(mu=px.mu.double(), theta=px.theta.double(), zi_logits=px.zi_logits)
        outputs |= {"log_likelihood": px.log_prob(tensors["X"]).sum(1)}
        losses = [module(tensors)[2].loss for _ in range(2000)]
        outputs["elbo"] = -torch.stack(losses).mean()
    if name in SCANVI:
        outputs["probabilities"] = model.predict(soft=True)[["T", "B", "NK"]]
    if name == "by_label":
        outputs["proportions"] = model.get_latent_representation(mc_samples=200_000)
    if name == "embedding":
        outputs["batches"] = model.get_batch_representation()
        for dof in (None, 3):
            model.differential_abundance(sample_key="site", dof=dof)
            outputs[f"densities_{dof}"] = adata.obsm.pop("da_log_probs")[["north", "south"]]
    if "minified" in name:
        outputs["validation"] = model.validation_indices
        adata.obsm["X_latent_qzm"], adata.obsm["X_latent_qzv"] = map(
            np.array, (outputs["z"], outputs["variance"])
        )
        model.minify_adata()
        model.save(HERE / name, overwrite=True, save_anndata=True)
    recorded |= {f"{name}/{key}": np.asarray(value) for key, value in outputs.items()}

scvi.settings.seed = 0
selected = scvi.data.poisson_gene_selection(
    adata, None, 5, batch_key="site", inplace=False, n_samples=200_000
)
recorded |= {f"selection/{name}": column.to_numpy() for name, column in selected.items()}
np.savez_compressed(HERE / "outputs.npz", **recorded)
