import shlex
import signal
import sys
import warnings

import pytest

from jaxopt_rl.cli import launch, main


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Run a command line in an empty folder. Returns its output, or its error message."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(launch, "start_jax", lambda *_: None)

    def run(line, fails=False):
        monkeypatch.setattr(sys, "argv", ["jaxopt-rl", *shlex.split(line)])
        with warnings.catch_warnings(), pytest.raises(SystemExit) as stop:
            main()
        assert bool(stop.value.code) == fails, stop.value.code
        return str(stop.value.code) if fails else capsys.readouterr().out

    return run
