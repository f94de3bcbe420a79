"""`jaxscvi bench`."""

import argparse
import json

from jaxscvi.bench import run, summary
from jaxscvi.support import drafts
from jaxscvi.support.messages import logger


def bench(arguments: argparse.Namespace) -> None:
    """Measure the device, print the figures and write them as JSON."""
    path = arguments.output or drafts.unused("jaxscvi-bench", ".json")
    with drafts.replacing(path, arguments.overwrite) as draft:
        results = run(arguments.n_genes, arguments.batch_sizes, arguments.seconds)
        print(summary(results))
        draft.write_text(json.dumps(results, indent=1))
    logger.info("Wrote %s.", path)
    if not results["ok"]:
        raise FloatingPointError("This device's results differ from the CPU's. Do not rely on it.")
