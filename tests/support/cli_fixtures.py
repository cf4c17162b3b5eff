"""Fixtures that run the command line in this process."""

import re
from pathlib import Path

import pytest

from maxmorph.cli import main


def snapshot_directory():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.fixture
def assert_command_succeeds(capsys):
    def run(command):
        status = main(command.split())
        out, err = capsys.readouterr()
        assert (status, out) == (0, "")
        assert re.fullmatch(r"(maxmorph: changed \S+% of the pixels\n)?", err), err

    return run


@pytest.fixture
def assert_command_fails(capsys):
    """Check that a command says one line, fails and leaves every file as it was."""

    def run(command, message):
        before = snapshot_directory()
        status = main(command.split())
        out, err = capsys.readouterr()
        assert status != 0
        assert out == ""
        assert len(err.splitlines()) == 1
        assert re.search(message, err), err
        assert snapshot_directory() == before

    return run
