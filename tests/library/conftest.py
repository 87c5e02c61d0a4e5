import subprocess
import sys

import pytest


@pytest.fixture
def cli(capsys):
    """Runs the command in this process, and returns its status, output and errors."""
    from gemmforge.cli import main

    def run(*arguments):
        with pytest.raises(SystemExit) as stopped:
            main(list(map(str, arguments)))
        return stopped.value.code, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def succeed():
    def run(*command, **keywords):
        command = [sys.executable, "-m", *command] if command[0] == "gemmforge" else command
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600, **keywords)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run
