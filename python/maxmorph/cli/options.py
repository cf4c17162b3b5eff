"""Click decorators for the arguments and options that several commands share."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

import maxmorph as mm
from maxmorph._backend.registry import get_named_device
from maxmorph._io import FORMATS
from maxmorph._utils.typing import Array
from maxmorph._utils.validation import check_positive
from maxmorph.cli.file_matching import PairingOptions
from maxmorph.cli.jobs import BatchOptions

type Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

PATH = click.Path(readable=False, path_type=Path)
POSITIVE_INT = click.IntRange(min=1)
BORDER_MODE = click.Choice(["reflect", "mirror", "nearest", "wrap", "constant"])


def make_device_transfer(name: str, model: object = None) -> Callable[[Array], Array]:
    """Check that `model` can run on the device, and return a function that copies arrays to it."""
    if name != "cpu" and isinstance(model, mm.WOperator):
        raise ValueError(f"operators run only on the CPU, so --device cannot be {name!r}")
    if name != "cpu" and isinstance(model, mm.Restorer) and model.detector_ is not None:
        raise ValueError(
            "this restorer detects damage with decision trees, which run only on the CPU, "
            f"so --device cannot be {name!r}"
        )
    device = get_named_device(name)

    def copy_to_device(pixels: Array) -> Array:
        with device.activate():
            copy: Array = device.xp.asarray(pixels)
        return copy

    return copy_to_device


def _group_parameters(name: str, record_type: Any, *decorators: Decorator) -> Decorator:
    """Add parameters, and pass those that are fields of a dataclass as one argument, `name`."""
    field_names = [field.name for field in dataclasses.fields(record_type)]

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(command)
        def call_command(**arguments: Any) -> Any:
            fields = {key: arguments.pop(key) for key in field_names if key in arguments}
            return command(**arguments, **{name: record_type(**fields)})

        decorated: Callable[..., Any] = call_command
        for decorator in reversed(decorators):
            decorated = decorator(decorated)
        return decorated

    return decorate


def _parse_format(text: str) -> str:
    suffix = "." + text.lower().removeprefix(".")
    names = [name[1:] for name, file_format in FORMATS.items() if file_format.writer]
    if suffix[1:] not in names:
        raise ValueError(f"{text!r} is not one of {', '.join(names)}")
    return suffix


def _parse_model_path(text: str) -> Path:
    from maxmorph._io.model_archive import is_model_path

    if not is_model_path(text):
        raise ValueError(f"{text}: a model's name must end in .npz")
    return Path(text)


def _parse_data_range(text: str) -> float:
    return check_positive("the value", float(text))


def _set_thread_count(_context: click.Context, _option: click.Parameter, count: int | None) -> None:
    if count is not None:
        mm.set_num_threads(count)


model = click.argument(
    "model",
    metavar="MODEL",
    help="The name of a pretrained model, such as pepper, or an .npz file.",
)
inputs = click.argument(
    "inputs",
    nargs=-1,
    required=True,
    type=PATH,
    metavar="INPUT...",
    help="Image files, or directories of them.",
)
paired_inputs = click.argument("inputs", type=PATH, help="An image file, or a directory of them.")
paired_targets = click.argument(
    "targets", type=PATH, help="The expected results, paired with the inputs by name."
)
model_output = click.option(
    "--output",
    "-o",
    required=True,
    type=_parse_model_path,
    metavar="MODEL.npz",
    help="The model file to write.",
)
masks = click.option(
    "--masks",
    type=PATH,
    metavar="PATH",
    help="Masks that are zero where pixels are ignored: one file for all inputs, or a directory.",
)
overwrite = click.option("--overwrite", is_flag=True, help="Replace existing outputs.")
device = click.option("--device", default="cpu", metavar="NAME", help="cpu, cuda or cuda:N.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print the results as JSON.")
seed = click.option(
    "--seed", type=click.IntRange(min=0), metavar="N", help="Random seed, for reproducible results."
)
threads = click.option(
    "--threads",
    type=POSITIVE_INT,
    metavar="N",
    callback=_set_thread_count,
    expose_value=False,
    help="Number of threads. Default: one for each core.",
)
data_range = click.option(
    "--data-range",
    type=_parse_data_range,
    metavar="VALUE",
    help="The sample value of full intensity, such as 4095 for 12 bits in a 16-bit file. Default: "
    "from the model or the file's dtype.",
)
mask_suffix = click.option(
    "--mask-suffix", metavar="TEXT", help="Pair NAME.* with the mask NAME<TEXT>.* and no other."
)
_recursive = click.option("--recursive", is_flag=True, help="Include subdirectories.")

# Passes `pairing_options`.
pairing = _group_parameters(
    "pairing_options",
    PairingOptions,
    _recursive,
    click.option(
        "--input-suffix",
        metavar="TEXT",
        help="Use only the inputs NAME<TEXT>.*, and pair them by NAME.",
    ),
    click.option(
        "--target-suffix",
        metavar="TEXT",
        help="Pair NAME.* with the target NAME<TEXT>.* and no other.",
    ),
    mask_suffix,
)

# Passes `batch_options`.
batch = _group_parameters(
    "batch_options",
    BatchOptions,
    inputs,
    click.option(
        "--output",
        "-o",
        required=True,
        metavar="OUT",
        help="A directory, or for one input file an image file.",
    ),
    click.option(
        "--format",
        "suffix",
        type=_parse_format,
        metavar="SUFFIX",
        help="Format of the files in an output directory, such as png. Default: each input's.",
    ),
    click.option(
        "--palette",
        type=click.Choice(["auto", "indices", "colours"]),
        default="auto",
        help="Filter an indexed or inverted image as its stored values or as its displayed "
        "colours. Default: the stored values for labels and display tables.",
    ),
    _recursive,
    overwrite,
    click.option(
        "--resume", is_flag=True, help="Continue an interrupted batch: skip existing outputs."
    ),
)
