"""`maxmorph info`."""

import json
from typing import Any

import click

import maxmorph as mm
from maxmorph._backend.device import CPU, CudaUnavailable, Device
from maxmorph.cli import options
from maxmorph.cli.terminal import escape_control_characters


@click.command()
@options.as_json
@options.threads
def info(as_json: bool) -> None:
    """Show the available hardware, and test each kernel on it.

    \b
    Example:
      maxmorph info
    """
    from maxmorph._backend.cuda import open_gpu

    properties = {
        "version": mm.__version__,
        "instruction_set": mm.instruction_set(),
        "threads": mm.get_num_threads(),
    }
    devices = {"cpu": CPU}
    try:
        gpu = open_gpu(None)
        properties["gpu"], devices[f"cuda:{gpu.index}"] = gpu.name, gpu
    except CudaUnavailable as reason:
        properties["gpu"] = f"none ({reason})"
    checks = [row for name, device in devices.items() for row in _run_self_test(name, device)]

    if as_json:
        print(json.dumps(properties | {"checks": checks}, indent=2))
    else:
        for name, value in properties.items():
            print(f"{name.replace('_', ' '):17}{escape_control_characters(str(value))}")
        print()
        for row in checks:
            status = "ok" if row["passed"] else "FAILED"
            print(f"{row['device']:8}{row['kernel']:27}{status:8}error {row['error']}")
    if not all(row["passed"] for row in checks):
        raise click.exceptions.Exit(1)


def _run_self_test(name: str, device: Device) -> list[dict[str, Any]]:
    from maxmorph._diagnostics.self_test import check_kernels

    # The error is text, since JSON has no NaN.
    return [
        {"device": name, "kernel": c.kernel, "passed": c.passed, "error": f"{c.error:.1e}"}
        for c in check_kernels(device)
    ]
