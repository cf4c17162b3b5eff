"""`maxmorph export`."""

from pathlib import Path

import click

import maxmorph as mm
from maxmorph._utils.atomic_write import open_atomic
from maxmorph._utils.validation import check_choice
from maxmorph.cli import options
from maxmorph.cli.jobs import check_outputs
from maxmorph.cli.terminal import prefix_errors, report_result


@click.command()
@options.model
@click.option(
    "--output", "-o", required=True, type=options.PATH, metavar="FILE", help="The .onnx file."
)
@click.option(
    "--dtype",
    default="float32",
    metavar="TYPE",
    help="The images' dtype: float32 (the default), uint8, uint16 or int16.",
)
@options.data_range
@options.overwrite
def export(model: str, output: Path, dtype: str, data_range: float | None, overwrite: bool) -> None:
    """Write a filter network, or a restorer without a detector, as ONNX, for images of any size.

    \b
    Example:
      maxmorph export pepper -o pepper.onnx --dtype uint8
    """
    net = mm.load(model)
    if not isinstance(net, mm.FilterNet) and isinstance(net, mm.Restorer):
        with prefix_errors(Path(model)):
            net = net.to_net()
    if not isinstance(net, mm.FilterNet):
        raise ValueError(f"{model}: only a FilterNet can be exported, not a {type(net).__name__}")
    if output.suffix.lower() != ".onnx":
        raise ValueError(f"{output}: the output's name must end in .onnx")
    check_outputs([output], [Path(model)], overwrite=overwrite)
    try:
        from maxmorph import onnx
    except ImportError as error:
        raise ValueError(f"export needs the onnx package ({error}): pip install onnx") from error
    exported = onnx.from_net(
        net, dtype=check_choice("--dtype", dtype, onnx.DTYPES), data_range=data_range
    )
    output.parent.mkdir(parents=True, exist_ok=True)
    with open_atomic(output) as file:
        file.write(exported.SerializeToString())
    report_result(f"Wrote {output}")
