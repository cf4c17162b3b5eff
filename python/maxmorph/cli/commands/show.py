"""`maxmorph show`."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path

import click

import maxmorph as mm
from maxmorph._diagnostics import plots
from maxmorph._utils.atomic_write import open_atomic
from maxmorph.cli import options
from maxmorph.cli.datasets import add_paths_to_errors, read_inputs
from maxmorph.cli.jobs import check_outputs, find_images
from maxmorph.cli.terminal import escape_control_characters, report_result

_SUFFIXES = ".png", ".svg", ".pdf"


@click.command()
@options.model
@click.argument(
    "inputs",
    nargs=-1,
    type=options.PATH,
    metavar="[INPUT]...",
    help="Images on which to measure the usage of a network's units.",
)
@click.option(
    "--output", "-o", type=options.PATH, metavar="FILE", help="The .png, .svg or .pdf to plot in."
)
@options.data_range
@options.device
@options.threads
@options.overwrite
def show(
    model: str,
    inputs: Sequence[Path],
    output: Path | None,
    data_range: float | None,
    device: str,
    overwrite: bool,
) -> None:
    """Describe a model, or plot it.

    The plot of a network shows its filters, their usage and its loss curve. That of an operator
    shows its feature importances. A restorer's is that of its detector, or else of its net.

    \b
    Examples:
      maxmorph show op.npz
      maxmorph show net.npz damaged.png -o net.png
    """
    loaded = mm.load(model)
    to_device = options.make_device_transfer(device, loaded)
    if output is not None and isinstance(loaded, mm.Restorer):
        loaded = loaded.detector_ or loaded.to_net()
    if inputs and (output is None or not isinstance(loaded, mm.FilterNet)):
        raise ValueError(
            "input images are used only for the unit usage in a network's plot, with -o"
        )
    if output is None:
        text = repr(loaded) if isinstance(loaded, mm.FilterNet) else loaded.summary()
        print(*map(escape_control_characters, text.splitlines()), sep="\n")
        return
    if output.suffix.lower() not in _SUFFIXES:
        raise ValueError(f"{output}: the plot's name must end in {', '.join(_SUFFIXES)}")
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("plotting needs the matplotlib package: pip install matplotlib")
    paths = find_images(inputs)
    check_outputs([output], paths, overwrite=overwrite)

    if isinstance(loaded, mm.WOperator):
        figure = plots.plot_operator(loaded)
    else:
        assert isinstance(loaded, mm.FilterNet)
        pages = read_inputs(paths, channel_count=loaded.input_channels)
        with add_paths_to_errors({"images": [page.path for page in pages]}):
            images = [to_device(page.pixels) for page in pages]
            unit_usage = loaded.wins(images, data_range=data_range) if images else None
        figure = plots.plot_net(loaded, unit_usage)
    output.parent.mkdir(parents=True, exist_ok=True)
    with open_atomic(output) as file:
        figure.savefig(file, format=output.suffix[1:].lower())
    report_result(f"Wrote {output}")
