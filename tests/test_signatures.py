"""Every public name of scvi-tools is supported, or is refused with advice.

`saved/scvi-tools/list_names.py` recorded the names.
"""

import inspect
import json
import logging
from pathlib import Path

import numpy as np
import optax
import pytest

import jaxscvi
from jaxscvi.model import BY_KIND
from jaxscvi.model.arguments import defaults_of, translated
from jaxscvi.support import scvi_tools_names as names
from jaxscvi.support.settings import Settings

RECORDED = json.loads((Path(__file__).parent / "saved/scvi-tools/names.json").read_text())


def members():
    for kind in BY_KIND:
        for name, arguments in RECORDED[kind].items():
            yield pytest.param(BY_KIND[kind], name, arguments, id=f"{kind}.{name}")


@pytest.mark.parametrize(("kind", "name", "arguments"), list(members()))
def test_each_member_takes_every_argument_at_its_default_or_gives_advice(kind, name, arguments):
    if name in names.ATTRIBUTES and name not in vars(kind):
        with pytest.raises(AttributeError) as error:
            getattr(kind, name)
        assert str(error.value).endswith(names.ATTRIBUTES[name])
        return
    member = getattr(kind, name)
    for argument, default in (arguments or {}).items():
        # A dict is one of keywords, each of which may be an argument of the method too.
        assert translated(name, member, {argument: default}).keys() <= defaults_of(member).keys()


@pytest.mark.parametrize("kind", BY_KIND)
def test_no_argument_by_position_means_something_else(kind):
    for name, theirs in RECORDED[kind].items():
        if theirs and name not in names.ATTRIBUTES:
            ours = inspect.signature(getattr(BY_KIND[kind], name)).parameters.values()
            ours = [p.name for p in ours if p.kind is p.POSITIONAL_OR_KEYWORD and p.name != "self"]
            moved = {own for own, other in zip(ours, theirs, strict=False) if own != other}
            # Their "prefix" and "registry" lie there, and neither passes for a flag or a seed.
            assert moved <= {"overwrite", "seed"}, name


def test_each_name_in_a_module_is_there_or_gives_advice():
    for module, listed in RECORDED["modules"].items():
        ours = getattr(jaxscvi, module) if module else jaxscvi
        for name in listed:
            if name in names.MEMBERS[ours.__name__]:
                with pytest.raises(AttributeError, match=f"has no {name}. [A-Za-z]"):
                    getattr(ours, name)
            else:
                assert getattr(ours, name) is not None
    for name in RECORDED["settings"]:
        assert hasattr(jaxscvi.settings, name) or name.startswith("mlflow")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"logger": "wandb"}, r"does not take logger='wandb'\. Pass callbacks"),
        ({"plan_kwargs": {"optimizer": "Custom"}}, "optax optimiser"),
        ({"plan_kwargs": {"learning_rte": 1}}, "Unknown argument of SCVI.train: 'learning_rte'"),
        ({"plan_kwargs": {"lr": 1}, "lr": 1}, "given lr twice"),
        ({"plan_kwargs": 0.1}, "must be a dict"),
        ({"plan_kwargs": {"lr": -1}}, "lr must be a number"),
        ({"plan_kwargs": {"reduce_lr_on_plateau": "no"}}, "must be True or False"),
        ({"callbacks": [object()]}, "list of functions"),
        ({"n_samples_per_label": 5}, "is for SCANVI"),
        ({"accelerator": "tpu"}, "JAX finds only the CPU"),
        ({"devices": 99}, r"jax.devices\(\) has"),
        ({"train_size": 0.9, "validation_size": 0.2}, "at most 1"),
        ({"split": [[0, 1, 2], [2, 3]]}, "overlap: 1 cell"),
        ({"early_stopping_monitor": "elbo_valid"}, "Did you mean 'elbo_validation'"),
        ({"lr": 0.1, "optimizer": optax.adam(0.1)}, "With your own"),
    ],
)
def test_what_a_run_cannot_do_is_refused_with_the_cause(adata, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxscvi.SCVI(adata).train(**options)


def test_settings_seed_models_and_numpy_and_refuse_a_typo(adata, monkeypatch):
    monkeypatch.setattr(jaxscvi.settings, "seed", 7)
    first = jaxscvi.data.synthetic_iid()
    assert (jaxscvi.SCVI(adata).seed, jaxscvi.SCVI(adata, seed=0).seed) == (7, 0)
    assert not np.array_equal(first.X, jaxscvi.data.synthetic_iid().X)
    jaxscvi.settings.seed = 7
    np.testing.assert_array_equal(first.X, jaxscvi.data.synthetic_iid().X)
    assert (first.X > 0).mean() == pytest.approx(0.7, abs=0.02)
    with pytest.raises(AttributeError, match="Did you mean 'seed'"):
        jaxscvi.settings.sead = 1

    logger = logging.getLogger("jaxscvi")
    monkeypatch.setattr(logger, "level", logger.level)
    Settings().verbosity = logging.ERROR
    assert logger.level == logging.ERROR
    logger.setLevel(logging.NOTSET)


def test_the_registry_shows_fields_and_labels_in_the_order_of_their_codes(adata, capsys):
    adata.obs["lane"] = np.arange(600) % 3
    fields = {"batch_key": "batch", "categorical_covariate_keys": ["lane"]}
    jaxscvi.SCANVI.setup_anndata(adata, "cell_type", "type0", **fields)
    model = jaxscvi.model.SCANVI(adata)
    for key, column in (("batch", "batch"), ("labels", "cell_type")):
        labels = model.adata_manager.get_state_registry(key).categorical_mapping
        assert (labels[model.get_from_registry(adata, key)[:, 0]] == adata.obs[column]).all()
    assert (model.get_from_registry(adata, jaxscvi.REGISTRY_KEYS.X_KEY) != adata.X).nnz == 0
    assert (model.summary_stats.n_batch, model.summary_stats.n_labels) == (2, 3)
    assert model.get_setup_arg("categorical_covariate_keys") == ["lane"]
    model.view_anndata_setup()
    assert "cell_type: ['type1', 'type2', 'type0']" in capsys.readouterr().out
