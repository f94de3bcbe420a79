"""Running the command inside the test's process."""

import pytest

from jaxscvi import cli


def run(*words):
    cli.main([str(word) for word in words])


def fails(capsys, *words):
    """The exit code and the last line of a command that must fail."""
    with pytest.raises(SystemExit) as stopped:
        run(*words)
    printed = capsys.readouterr().err
    assert "Traceback" not in printed
    return stopped.value.code, printed.splitlines()[-1]
