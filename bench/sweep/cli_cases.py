"""The sweep's cases for the command line: whole processes, from files to files."""

import dataclasses
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

import maxmorph as mm
from bench.baselines import filter_net
from bench.sweep.case import Case, Comparison, ImageSpec, make_agreement_check
from bench.sweep.maxout_cases import DEGRADATIONS, TOLERANCE, count_weights

_ROOT = tempfile.TemporaryDirectory()
# With cached bytecode, as after an installation.
_ENVIRONMENT = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": f"{_ROOT.name}/bytecode"}


def _run_python(output_directory: Path, *arguments: object) -> Path:
    command = sys.executable, *map(str, arguments)
    subprocess.run(command, env=os.environ | _ENVIRONMENT, check=True, stdout=subprocess.DEVNULL)
    return output_directory


def make_comparison(name: str, spec: ImageSpec, file_count: int, suffix: str) -> Comparison:
    """`name` is a pretrained model, or the footprint of a closing."""
    root = Path(tempfile.mkdtemp(dir=_ROOT.name))
    inputs, outputs, baseline_outputs = directories = [root / x for x in ("in", "out", "baseline")]
    for directory in directories:
        directory.mkdir()
    degrade = partial(DEGRADATIONS[name], rng=0) if name in DEGRADATIONS else np.asarray
    specs = [dataclasses.replace(spec, seed=spec.seed + index) for index in range(file_count)]
    images = [each.make_array(degrade) for each in specs]
    for index, image in enumerate(images):
        mm.imwrite(inputs / f"{index}.{suffix}", image)
    if name in DEGRADATIONS:
        net, filter_path, command = mm.load(name), root / "net.onnx", ["apply", name]
        filter_path.write_bytes(filter_net.make_onnx_model(net, images[0]))
        baseline, margin, tolerance, tap_count = (
            "ONNX Runtime",
            net.halo,
            TOLERANCE,
            count_weights(net),
        )
    else:
        shape, _, size = name.partition(":")
        footprint = mm.disk(int(size)) if shape == "disk" else np.ones((int(size),) * 2)
        np.save(filter_path := root / "kernel.npy", footprint.astype(np.uint8))
        command = ["morph", "close", "--footprint", name]
        baseline, margin, tolerance, tap_count = "OpenCV", len(footprint), 0, 0

    def compare_outputs(*directories: Path) -> bool:
        are_close = make_agreement_check(tolerance, spec.get_interior(margin))
        names = [path.name for path in inputs.iterdir()]
        return all(are_close(*(mm.imread(x / name) for x in directories)) for name in names)

    script, pixels = Path(__file__).parents[1] / "baselines" / "cli_script.py", np.stack(images)
    script_arguments = filter_path, inputs, baseline_outputs, mm.get_num_threads()
    arguments = *command, inputs, "-o", outputs, "--overwrite"
    return Comparison(
        partial(_run_python, outputs, "-m", "maxmorph", *arguments),
        {baseline: partial(_run_python, baseline_outputs, script, *script_arguments)},
        compare_outputs,
        pixels,
        pixels.size * tap_count,
    )


def generate_cases(rng: np.random.Generator) -> Iterator[Case]:
    disk, square = f"disk:{rng.integers(2, 11)}", f"square:{2 * rng.integers(1, 11) + 1}"
    for name, layout, dtype, pixel_count, file_count, suffix in [
        ("pepper", "large", "uint8", 2e5, 8, "png"),
        (disk, "large", "uint8", 1e6, 24, "png"),
        (square, "colour", "uint8", 1e7, 1, "png"),
        (disk, "large", "uint16", 4e6, 8, "tif"),
        ("impulse", "small", "uint8", 1e5, 1, "png"),
    ]:
        spec = ImageSpec.sample(rng, layout, dtype, pixel_count)
        group, command = (
            ("maxout", "apply") if name in DEGRADATIONS else ("morphology", "morph close")
        )
        title = f"maxmorph {command} {name}, {file_count} {suffix} of {spec}"
        yield Case(group, title, partial(make_comparison, name, spec, file_count, suffix))
