"""The `jaxscvi` command."""

import logging
import re
import shlex
import sys
import traceback
from collections.abc import Sequence

from jaxscvi.cli.arguments import parser

BAD_INPUT, FAILED, INTERRUPTED = 2, 1, 130
# The library's advice, in the command's own terms.
_FLAGS = {
    r"pass layer='([^']*)'": r"pass --layer \1",
    r"pass layer=None": "leave --layer out",
    r"\(pass adata\.raw\.to_adata\(\), with layer=None\)": "(save it as a file of its own)",
    r"check_counts=False": "--no-check-counts",
    r"batch_correction=False": "--no-batch-correction",
    r"pass sample_key": "use jaxscvi de --sample-key",
    r"unlabeled_category": "--unlabeled",
    r"adata\.(obs|X|layers|raw)": r"\1",
}


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command line. It exits with 2 for bad input, 1 for a failure and 130 for Ctrl-C."""
    words = list(sys.argv[1:] if argv is None else argv)
    arguments = parser().parse_args(words)
    arguments.command_line = shlex.join(["jaxscvi", *words])
    logger, handler = logging.getLogger("jaxscvi"), logging.StreamHandler()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        from jaxscvi.cli import (
            apply,  # After parsing, so that --help is quick.
            fit,  # After parsing, so that --help is quick.
        )

        commands = {"fit": fit, "demo": fit, "embed": apply, "de": apply, "annotate": apply}
        getattr(commands[arguments.command], arguments.command)(arguments)
    except KeyboardInterrupt:
        print("jaxscvi: interrupted", file=sys.stderr)
        sys.exit(INTERRUPTED)
    except Exception as error:
        if arguments.debug:
            traceback.print_exc()
        print(f"jaxscvi: error: {_one_line(error)}", file=sys.stderr)
        bad_input = isinstance(error, ValueError | FileNotFoundError | FileExistsError)
        sys.exit(BAD_INPUT if bad_input else FAILED)
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def _one_line(error: Exception) -> str:
    text = str(error)
    if not isinstance(error, ValueError | OSError | MemoryError | FloatingPointError):
        text = f"{type(error).__name__}: {text} (--debug shows where)"
    for pattern, flag in _FLAGS.items():
        text = re.sub(pattern, flag, text)
    return " ".join([*text.split(), *getattr(error, "__notes__", [])])
