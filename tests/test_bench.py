import json

import pytest
from commands import fails, run

from jaxscvi import bench
from jaxscvi.bench import checks, rates

SMALL = ("bench", "--n-genes", 100, "--batch-sizes", 32, "--seconds", 0)


def test_the_command_measures_checks_and_fails_on_a_wrong_device(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run(*SMALL)
    results, printed = (
        json.loads((tmp_path / "jaxscvi-bench.json").read_text()),
        capsys.readouterr(),
    )
    assert results["ok"] and results["versions"]["jax"] in printed.out
    assert f"Running on {results['device']}" in printed.err
    tasks = [rate["task"] for rate in results["rates"]]
    assert tasks == ["Feeding", "Training", "Embedding", "Bayes factors"]
    assert all(rate["cells_per_second"] > 0 and rate["peak_mib"] > 0 for rate in results["rates"])
    assert "--overwrite" in fails(capsys, *SMALL, "-o", "jaxscvi-bench.json")[1]

    monkeypatch.setattr(rates, "of_model", lambda *_: results["rates"])
    outputs, errors = checks._outputs, iter([1.001, 1])
    monkeypatch.setattr(
        checks, "_outputs", lambda m: [x * e for e in [next(errors)] for x in outputs(m)]
    )
    code, message = fails(capsys, *SMALL)
    assert code == 1 and "differ from the CPU's" in message
    wrong = json.loads((tmp_path / "jaxscvi-bench-2.json").read_text())
    assert [check["ok"] for check in wrong["checks"]] == [False, False, True, True]


@pytest.mark.parametrize("sizes", [2000, [], [0], [10**9], [100.5]])
def test_bad_sizes(sizes):
    with pytest.raises((ValueError, TypeError), match="n_genes"):
        bench.run(sizes)
