"""`maxmorph morph`."""

from collections.abc import Callable
from pathlib import Path

import click
import numpy as np

import maxmorph as mm
from maxmorph._morphology.footprints import box
from maxmorph._utils.typing import Array
from maxmorph._utils.validation import check_int
from maxmorph.cli import options
from maxmorph.cli.batch import Transform, run_batch
from maxmorph.cli.datasets import get_mask_values
from maxmorph.cli.jobs import BatchOptions, plan_batch
from maxmorph.cli.morphology_operations import OPERATIONS, Settings, get_connectivity
from maxmorph.cli.sources import SourcePage, open_source
from maxmorph.cli.terminal import USER_ERRORS, format_error
from maxmorph.cli.volumes import VolumeFilter

_DEFAULT_MIN_SIZE = 64
_MAX_DEPTH = 1023


def _make_cuboid(depth: int, height: int, width: int) -> Array:
    plane = box(height, width)
    return np.broadcast_to(plane, (check_int("DEPTH", depth, 1, _MAX_DEPTH), *plane.shape))


# The syntax of each footprint -> the function that makes it from its numbers.
_FOOTPRINTS: dict[str, Callable[..., Array]] = {
    "disk:RADIUS": mm.disk,
    "diamond:RADIUS": mm.diamond,
    "square:SIDE": lambda side: box(side, side),
    "box:HEIGHT,WIDTH": box,
    "line:LENGTH,ANGLE": mm.line,
    "ball:RADIUS": mm.ball,
    "box:DEPTH,HEIGHT,WIDTH": _make_cuboid,
}


def _read_footprint(path: Path) -> Array:
    with open_source(path) as file:
        masks = [np.atleast_3d(get_mask_values(page)).any(axis=2) for page in file.iterate_pages()]
    if len({mask.shape for mask in masks}) > 1 or not np.any(masks):
        raise ValueError("expected pages of one size with some nonzero pixels")
    return masks[0] if len(masks) == 1 else np.stack(masks)


def _parse_footprint(text: str) -> Array:
    name, _, arguments = text.partition(":")
    forms = [form for form in _FOOTPRINTS if form.startswith(name + ":")]
    try:
        if not forms:
            if not Path(text).is_file():
                raise ValueError(f"expected an image file or one of {', '.join(_FOOTPRINTS)}")
            return _read_footprint(Path(text))
        form = next((form for form in forms if form.count(",") == arguments.count(",")), None)
        if form is None or not arguments:
            raise ValueError(f"expected {' or '.join(forms)}")
        numbers = map(float, arguments.split(","))
        return _FOOTPRINTS[form](*(int(x) if x.is_integer() else x for x in numbers))
    except (*USER_ERRORS, TypeError) as error:
        message = f"{text}: {format_error(error)}"
        raise click.BadParameter(message, param_hint="--footprint") from error


@click.command()
@click.argument(
    "name",
    type=click.Choice(list(OPERATIONS)),
    metavar="OPERATION",
    help=", ".join(OPERATIONS) + ".",
)
@options.batch
@click.option(
    "--footprint",
    metavar="SHAPE",
    help=f"{', '.join(_FOOTPRINTS)}, or an image file that is zero outside the shape. Default: "
    "square:3; diamond:1 for fill-holes and remove-small, where it is the connectivity.",
)
@click.option(
    "--mode",
    type=options.BORDER_MODE,
    default="reflect",
    show_default=True,
    help="Border mode; constant is zero.",
)
@click.option(
    "--min-size",
    type=options.POSITIVE_INT,
    metavar="N",
    help=f"For remove-small: remove objects of fewer pixels. Default: {_DEFAULT_MIN_SIZE}.",
)
@options.device
@options.threads
def morph(
    name: str,
    batch_options: BatchOptions,
    footprint: str | None,
    mode: str,
    min_size: int | None,
    device: str,
) -> None:
    """Apply a morphological operation to each channel, in 3-D if the footprint is 3-D.

    \b
    Examples:
      maxmorph morph close scan.tif --footprint disk:5 -o closed.tif
      maxmorph morph white-tophat cells/ --footprint disk:25 -o flat/
      maxmorph morph median stack.ome.tif --footprint ball:2 -o smooth.ome.tif
    """
    operation = OPERATIONS[name]
    is_global = operation.pass_count is None
    if min_size is not None and name != "remove-small":
        raise ValueError("--min-size is only for remove-small")
    if footprint is None:
        footprint = "diamond:1" if is_global else "square:3"
    settings = Settings(
        _parse_footprint(footprint),
        mode,
        min_size or _DEFAULT_MIN_SIZE,
        options.make_device_transfer(device),
    )
    if is_global:
        get_connectivity(settings.footprint)  # an invalid footprint is reported once

    def filter_array(pixels: Array, invalid_mask: Array | None) -> Array:
        return operation.apply(pixels, invalid_mask, settings)

    def filter_page(page: SourcePage) -> Array:
        return filter_array(page.unfilled_pixels, page.invalid_mask)

    transform: Transform = filter_page
    if settings.footprint.ndim == 3:
        radius = len(settings.footprint) // 2
        halo = None if operation.pass_count is None else operation.pass_count * radius
        transform = VolumeFilter(filter_array, halo, wraps=mode == "wrap")
    run_batch(
        plan_batch(batch_options),
        transform,
        "Filtering",
        result_kind=operation.result_kind,
        other_inputs=[Path(footprint)],
    )
