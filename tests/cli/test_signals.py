"""A signal ends a command within a second and leaves no temporary file."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import maxmorph as mm

TIMEOUT_SECONDS = 5  # allows for a loaded machine; the blocked write takes minutes

BLOCKED_WRITE = """
import hashlib, os, signal, sys
from maxmorph.cli import main
signal.signal(signal.SIGINT, signal.default_int_handler)
# Compiled code that does not poll for signals.
os.fsync = lambda _: print(flush=True) or hashlib.pbkdf2_hmac("sha256", b"", b"", 10**9)
sys.exit(main())
"""


@pytest.mark.parametrize(
    ("number", "command"),
    [
        (signal.SIGINT, "morph open in.png -o out.png"),
        (signal.SIGTERM, "morph open in.png -o out.png"),
        (signal.SIGTERM, "train in.png --degrade pepper:0.5 --window 3 --steps 1 -o out.npz"),
    ],
)
def test_signal_interrupts_a_blocked_write(tmp_path, number, command):
    mm.imwrite(tmp_path / "in.png", np.full((32, 32), 9, np.uint8))
    arguments = [sys.executable, "-c", BLOCKED_WRITE, *command.split()]
    with subprocess.Popen(arguments, cwd=tmp_path, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            process.send_signal(number)
            assert process.wait(TIMEOUT_SECONDS) == 128 + number
        finally:
            process.kill()
    assert os.listdir(tmp_path) == ["in.png"]
