"""Restore an image and train both kinds of model, with the installed package alone.

Usage: main_job.py [FILE...], where each FILE, such as _pretrained/pepper.npz, must be installed.
"""

import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import numpy as np

import maxmorph as mm
from maxmorph import _cpu

PACKAGE = Path(mm.__file__).parent


def run_command(line: str, **variables: str) -> None:
    program = Path(sysconfig.get_path("scripts"), "maxmorph")
    subprocess.run([program, *line.split()], env=os.environ | variables, check=True)


def require(condition: bool, message: str) -> None:
    if not condition:
        sys.exit(f"main_job.py: {message}")


def check_restoration(model: str, min_psnr: float, **variables: str) -> None:
    run_command(f"apply {model} damaged.png -o restored.png --overwrite", **variables)
    psnr = mm.metrics.psnr(mm.imread("restored.png"), mm.imread("clean.png"))
    print(model, *variables.values(), f"{psnr:.1f} dB", flush=True)
    require(psnr > min_psnr, f"{model} should reach {min_psnr} dB")


def main() -> None:
    require(PACKAGE.is_relative_to(sysconfig.get_path("platlib")), f"{PACKAGE} is not installed")
    for name in "py.typed", "_cpu.pyi", *sys.argv[1:]:
        require(any(PACKAGE.glob(name)), f"the package lacks {name}")
    for path in sorted(PACKAGE.glob("_pretrained/*.npz")):
        print(path.stem, mm.load(path.stem), flush=True)

    rings = 128 + 100 * np.cos(np.hypot(*np.ogrid[-100:100, -150:150]) / 5)
    mm.imwrite("clean.png", rings.astype(np.uint8))
    run_command("degrade clean.png --degrade pepper:0.5 --seed 0 -o damaged.png")
    for name in _cpu.get_instruction_sets():
        run_command(
            "info", MAXMORPH_ISA=name
        )  # checks each kernel against its reference implementation
        check_restoration("pepper", 35, MAXMORPH_ISA=name)
    run_command("train clean.png --degrade pepper:0.5 --steps 200 --seed 0 -o net.npz")
    check_restoration("net.npz", 28)

    mm.imwrite("bright.png", rings > 128)
    run_command("learn damaged.png bright.png --features raw --samples 5000 --seed 0 -o op.npz")
    accuracy = np.mean((mm.load("op.npz")(mm.imread("damaged.png")) > 0) == (rings > 128))
    print(f"op.npz {accuracy:.1%} accuracy")
    require(bool(accuracy > 0.9), "op.npz should reach an accuracy of 90%")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        main()
