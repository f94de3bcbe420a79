"""What becomes of each name of scvi-tools that jaxscvi does not have as its own.

This is the one place for them. `arguments` applies the rules, and tests/test_signatures.py checks
that no name of scvi-tools is left out.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Harmless(NamedTuple):
    """Accepted with any value, as it cannot change a result."""


class Only(NamedTuple):
    """Accepted with these `values`, which ask for nothing new. Any other gets the `advice`."""

    values: tuple[Any, ...]
    advice: str


class Renamed(NamedTuple):
    """Our argument `name`, with any of the `values` that are spelled differently too."""

    name: str
    values: Mapping[Any, Any] = {}


class Unpacked(NamedTuple):
    """A dict whose items are further keywords. Its own `rules` come first."""

    rules: Mapping[str, Any] = {}


Rules = dict[str, Harmless | Only | Renamed | Unpacked]


def _harmless(names: str) -> Rules:
    return dict.fromkeys(names.split(), Harmless())


def _refused(names: str, advice: str, *values: Any) -> Rules:
    return dict.fromkeys(names.split(), Only((None, *values), advice))


_ON_DISK = "To stream counts from disk, give the paths of h5ad files or Zarr stores as adata."
_OWN_PARTS = "It is torch's. Pass a Flax module as encoder, decoder or posterior instead."
_OWN_OPTIMIZER = "Pass any optax optimiser as optimizer."
_WATCHING = "Pass callbacks=[f], and f(model, epoch, metrics) is called after each epoch."
_CHECKPOINTS = "Pass checkpoint_dir to resume a run, or early_stopping=True to keep its best epoch."
_FOR_MARKERS = "For the genes behind a label, run differential_expression on the predictions."
_MIXING = "Batches mix without an adversary. For more, pass penalties=[jaxscvi.core.MMD()]."
_BY_NAME = "A model keeps its own fields, and checks any adata that it is given against them."

_DATA = _refused("registry datamodule dataloader", _ON_DISK)
_MUDATA = _refused("legacy_mudata_format", "Pass the RNA modality as an AnnData.", False)
_LOADER = _harmless("batch_size num_workers persistent_workers pin_memory load_sparse_tensor")
_OUTPUT = _DATA | _LOADER | _harmless("silent n_mc_samples_per_pass")
_OUTPUT |= {"data_loader_kwargs": Unpacked()}
_IMPORTANCE = _harmless("max_cells") | {"n_mc_samples": Renamed("n_importance_samples")}
_IMPORTANCE |= _refused("truncation", "Each cell's weights are normalised on their own.", False)
_DEVICE: Rules = {"use_gpu": Renamed("accelerator", {True: "gpu", False: "cpu", None: "auto"})}

_MODEL = {
    **_DATA,
    **_harmless("extra_payload_autotune labels_groups"),
    **_refused("extra_encoder_kwargs extra_decoder_kwargs", _OWN_PARTS, {}),
    **_refused("use_labels_groups", "Labels have no groups. Leave it out.", False),
    **_refused("y_prior", "Labels are equally likely. To weigh them, pass n_samples_per_label."),
    "batch_embedding_kwargs": Unpacked(),
    "gene_dispersion": Renamed("dispersion"),
    "n_layers_encoder": Renamed("n_layers"),
    "dropout_rate_encoder": Renamed("dropout_rate"),
    **_harmless("empirical_protein_background_prior bias"),  # Both always start from the data.
    **_refused("panel_key", "Give it to setup_anndata.", "batch"),
    **_refused("protein_dispersion", "Each protein has one dispersion.", "protein"),
}
_OPTIMIZER = Unpacked({"optimizer": Only(("Adam", "AdamW"), _OWN_OPTIMIZER)})
_TRAIN = {
    **_DATA,
    **_DEVICE,
    **_LOADER,
    **dict.fromkeys(["plan_kwargs", "plan_config"], _OPTIMIZER),
    **dict.fromkeys(["datasplitter_kwargs", "trainer_config"], Unpacked()),
    "external_indexing": Renamed("split"),
    # SOLO scores each cell with a classifier that never saw it, so it needs none of these.
    **_harmless("train_size validation_size shuffle_set_split check_val_every_n_epoch"),
    **_harmless("early_stopping early_stopping_patience early_stopping_min_delta"),
    **_harmless("early_stopping_warmup_epochs enable_progress_bar"),
    **_refused("lr", "SOLO sets its own rate. Leave it out.", 0.001),
    **_refused("accelerator devices", "Use jax.default_device.", "auto", "cpu", 1),
    **_harmless("benchmark deterministic compile compile_kwargs fused_optimizer"),
    **_harmless("drop_last distributed_sampler"),  # No minibatch is short, and all are shared.
    **_harmless("enable_model_summary num_sanity_val_steps log_every_n_steps default_root_dir"),
    **_harmless("progress_bar_refresh_rate simple_progress_bar checkpointing_monitor"),
    **_refused("optimizer_creator update_only_decoder", _OWN_OPTIMIZER, False),
    **_refused("logger log_save_dir learning_rate_monitor on_step", _WATCHING, False),
    **_refused("on_epoch", "The history always has a row for each epoch.", True),
    **_refused("enable_checkpointing ckpt_path", _CHECKPOINTS, False),
    **_refused("adversarial_classifier scale_adversarial_loss", _MIXING, False, "auto"),
    **_refused("max_steps min_steps min_epochs", "Pass max_epochs or n_epochs.", -1),
    **_refused("max_time", f"{_WATCHING} It stops the run by raising StopIteration."),
    **_refused("limit_train_batches limit_val_batches", "Pass train_size or validation_size.", 1),
    **_refused("accumulate_grad_batches", "Pass a larger batch_size.", 1),
    **_refused("gradient_clip_algorithm", _OWN_OPTIMIZER, "norm"),
    **_refused("precision", "Use jax.default_matmul_precision.", 32, "32", "32-true"),
    **_refused(
        "strategy",
        "Pass devices alone: each minibatch is shared between them.",
        *("auto", "ddp", "ddp_find_unused_parameters_true"),
        "ddp_notebook_find_unused_parameters_true",
    ),
}
_COMPARING = {
    **_OUTPUT,
    "importance_weighting_kwargs": Unpacked(_IMPORTANCE),
    **_harmless("use_permutation m_permutation"),  # How the Monte-Carlo pairs are formed.
    **_refused("threshold_counts", "No offset is estimated. Pass pseudocounts for one.", 0.01),
    **_refused("change_fn m1_domain_fn", "Pass delta, or use the lfc_ columns.", "log-fold"),
    **_refused("scale_protein sample_protein_mixing", "Proteins are tested as counts.", False),
    **_refused("cred_interval_lvls", "lfc_lower and lfc_upper bound the central 95%.", []),
}
_LOADING = _DATA | _DEVICE
_LOADING |= _refused("allowed_classes_names_list", "Open a model with its own class.", [])

# By the name of the method. All the others are outputs.
ARGUMENTS: dict[str, Rules] = {
    "__init__": _MODEL,
    "from_scvi_model": _MODEL,
    "setup_anndata": _harmless("use_minified"),
    "train": _TRAIN,
    "save": _DATA | _MUDATA | _harmless("save_kwargs as_dense convert_strings_to_categoricals"),
    "load": _LOADING,
    "load_query_data": _LOADING,
    "get_var_names": _MUDATA,
    "get_anndata_manager": _harmless("required"),
    "get_normalized_expression": _OUTPUT | _IMPORTANCE,
    "differential_expression": _COMPARING,
    # It scales the draws, and a correlation is the same on any scale.
    "get_feature_correlation_matrix": _OUTPUT
    | _harmless("rna_size_factor")
    | _refused("log_transform", 'Pass correlation_type="spearman".', False),
    "prepare_query_mudata": _refused("return_reference_var_names", "Use get_var_names.", False),
    "predict": _OUTPUT | _refused("ig_interpretability ig_args", _FOR_MARKERS, False),
}


def rules_of(method: str) -> Rules:
    """The rules for the arguments of the method of this name."""
    return ARGUMENTS.get(method, _OUTPUT)


def _each(names: str, advice: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), advice)


# What to write instead of an attribute of a model.
ATTRIBUTES = {
    "module": "model.vae is the Flax module, and model.variables its weights.",
    **_each("init_params_ n_latent", "model.vae.config has the model's options."),
    **_each(
        "protein_state_registry modalities", "model.schema.proteins has their names and place."
    ),
    "get_importance_weights": 'Pass weights="importance" to get_normalized_expression.',
    "convert_legacy_save": "Convert a model from before 0.15 with scvi-tools itself, then load it.",
    "prepare_query_mudata": "Leave it out: load_query_data needs no padding.",
    "minify_mudata": "A model with proteins cannot be minified.",
    **_each(
        "get_normalized_function_name get_normalized_function_name_",
        "It is always get_normalized_expression.",
    ),
    "setup_annbatch": _ON_DISK,
    **_each("trainer run_id run_id_ run_name run_name_", _WATCHING),
    **_each("unsupervised_history_ semisupervised_history_", "Each model has its own history."),
    "was_pretrained": "A SCANVI is pretrained if it came from from_scvi_model.",
    "id": "Use Python's id(model).",
    **_each("shap_predict shap_adata_predict get_ranked_features", _FOR_MARKERS),
    **_each("register_manager deregister_manager transfer_fields", _BY_NAME),
    "update_setup_method_args": "Call setup_anndata again, and make a new model.",
    "data_registry": "Use get_from_registry(adata, key).",
}

# What to write instead of a name in one of scvi-tools' modules.
_NOT_YET = "Use scvi-tools for this one, or see docs/adding-a-model.md."
MEMBERS = {
    "jaxscvi": {
        **_each("module nn", "jaxscvi.core has the model's parts."),
        "dataloaders": _ON_DISK,
        "criticism": "Use model.get_gene_checks() or model.report(path).",
        "autotune": f"Use Optuna or the like. {_WATCHING}",
        "utils": "Those serve scvi-tools' own code.",
    },
    "jaxscvi.model": {
        **_each("AUTOZI PEAKVI CondSCVI DestVI MULTIVI AmortizedLDA", _NOT_YET),
        **_each("JaxSCVI mlxSCVI", "Use SCVI."),
        "utils": "For a picture, use scanpy.tl.umap or jaxscvi.pl.embedding.",
    },
    "jaxscvi.external": _each(
        "SCAR GIMVI JointEmbeddingSCVI JointEmbeddingVAE Decipher RNAStereoscope Tangram "
        "SpatialStereoscope CellAssign TOTALANVI SCBASSET POISSONVI ContrastiveVI SysVI VELOVI "
        "MRVI METHYLVI METHYLANVI RESOLVI SCVIVA CYTOVI DIAGVI DRVI VIVS",
        _NOT_YET,
    ),
    "jaxscvi.data": {
        **_each(
            "annotation_simulation brainlarge_dataset breast_cancer_dataset cellxgene cortex "
            "dataset_10x frontalcortex_dropseq heart_cell_atlas_subsampled mouse_ob_dataset retina "
            "pbmc_dataset pbmc_seurat_v4_cite_seq pbmcs_10x_cite_seq prefrontalcortex_starmap "
            "purified_pbmc_dataset smfish spleen_lymph_cite_seq",
            "It downloads no data. Read the file with anndata, or try jaxscvi.datasets.pbmc().",
        ),
        **_each(
            "read_10x_atac read_10x_multiome organize_multiome_anndatas add_dna_sequence "
            "reads_to_fragments",
            "It has no model of chromatin. Use scvi-tools or muon.",
        ),
        **_each("AnnTorchDataset AnnDataManager AnnDataManagerValidationCheck", _BY_NAME),
    },
    "jaxscvi.train": {
        "SaveCheckpoint": _CHECKPOINTS,
        "LoudEarlyStopping": "Pass early_stopping=True.",
        **_each("TrainingPlanConfig TrainerConfig", "Pass a dict, or keywords of train."),
        **_each("TrainingPlan Trainer TrainRunner", "Write a loop over jaxscvi.train_step."),
    },
    "jaxscvi.hub": _each(
        "HubMetadata HubModelCardHelper", "Save the model, and use huggingface_hub.upload_folder."
    ),
}


def no_member(module: str, name: str) -> AttributeError:
    """The error for a name that `module` lacks."""
    if name in MEMBERS[module]:
        return AttributeError(f"{module} has no {name}. {MEMBERS[module][name]}")
    return AttributeError(f"module {module!r} has no attribute {name!r}")


def activation_name(activation: Any) -> str:
    """The `var_activation` that a name, or a function or module of torch or JAX, stands for."""
    if activation is None or isinstance(activation, str):
        return activation or "exp"
    name = getattr(activation, "__name__", type(activation).__name__).lower()
    return name if (beta := getattr(activation, "beta", 1)) == 1 else f"{name} with beta={beta}"
