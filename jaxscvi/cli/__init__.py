"""The `jaxscvi` command."""

import gc
import logging
import shlex
import sys
import traceback
from collections.abc import Sequence

from jaxscvi.cli.arguments import parser
from jaxscvi.support.messages import in_command, logger

BAD_INPUT, FAILED, INTERRUPTED = 2, 1, 130


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command line. It exits with 2 for bad input, 1 for a failure and 130 for Ctrl-C."""
    words = list(sys.argv[1:] if argv is None else argv)
    arguments = parser().parse_args(words)
    arguments.command_line = shlex.join(["jaxscvi", *words])
    handler, level, outside = logging.StreamHandler(), logger.level, in_command.set(True)
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        from jaxscvi.cli import apply, bench, fit  # After parsing, so that --help is quick.
        from jaxscvi.support import device

        gc.freeze()  # Collecting garbage would search the libraries' objects for a second in all.
        commands = dict(fit=fit, demo=fit, embed=apply, de=apply, annotate=apply, bench=bench)
        logger.info("Running on %s.", device.description())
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
        gc.unfreeze()
        logger.removeHandler(handler)
        logger.setLevel(level)
        in_command.reset(outside)


def _one_line(error: Exception) -> str:
    text = str(error)
    if not isinstance(error, ValueError | OSError | MemoryError | FloatingPointError):
        text = f"{type(error).__name__}: {text} (--debug shows where)"
    return " ".join([*text.split(), *getattr(error, "__notes__", [])])
