"""`maxmorph train`."""

from __future__ import annotations

import json
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import click
import numpy as np

import maxmorph as mm
from maxmorph._backend.registry import get_named_device
from maxmorph._data.degradations import Degradation
from maxmorph._utils.errors import ArgumentError
from maxmorph._utils.typing import Array
from maxmorph.cli import options
from maxmorph.cli.datasets import (
    add_paths_to_errors,
    check_distinct_targets,
    find_pairs,
    format_size,
    list_paths,
    read_examples,
    read_inputs,
)
from maxmorph.cli.degradation_option import make_degradation_option
from maxmorph.cli.file_matching import PairingOptions, list_inputs
from maxmorph.cli.jobs import check_outputs
from maxmorph.cli.terminal import format_count, report_error, report_result

_STEPS_IN_SUMMARY = 100  # one step's loss is noisy


@click.command()
@options.inputs
@options.model_output
@make_degradation_option(required=False)
@click.option(
    "--targets",
    type=options.PATH,
    metavar="PATH",
    help="The expected results, paired with the inputs by name.",
)
@click.option(
    "--self-supervised", is_flag=True, help="Learn to denoise from the noisy inputs alone."
)
@options.pairing
@click.option(
    "--from", "initial_model", metavar="MODEL", help="Fine-tune a pretrained model or an .npz file."
)
@click.option(
    "--layers",
    metavar="KIND,...",
    help="In order: convex, concave, dilation, erosion. Default: convex,concave.",
)
@click.option(
    "--window", type=options.POSITIVE_INT, metavar="N", help="Side of each filter. Default: 11."
)
@click.option(
    "--units",
    type=options.POSITIVE_INT,
    metavar="N",
    help="Filters for each output channel of a layer. Default: 49.",
)
@click.option(
    "--channels",
    type=options.POSITIVE_INT,
    metavar="N",
    help="Channels between layers. Default: as many as --input-channels.",
)
@click.option(
    "--input-channels",
    type=options.POSITIVE_INT,
    metavar="N",
    help="3 takes RGB as one image. Default: 1, which filters each channel independently.",
)
@click.option("--skip", is_flag=True, default=None, help="Every layer also reads the input image.")
@click.option(
    "--equivariant",
    is_flag=True,
    default=None,
    help="Make the network commute with changes of brightness and contrast.",
)
@click.option(
    "--interpolate/--no-interpolate",
    default=None,
    help="Initialise missing pixels by interpolation, not zero. Default: only with --equivariant.",
)
@click.option(
    "--bias/--no-bias",
    default=None,
    help="Learn biases, which tie a network to one intensity scale. Default: only with --targets.",
)
@click.option(
    "--keep-undamaged", is_flag=True, default=None, help="Change only pixels detected as corrupted."
)
@click.option(
    "--mode",
    metavar="MODE",
    help="Border mode: reflect (the default), mirror, nearest, wrap or constant.",
)
@click.option(
    "--steps",
    type=options.POSITIVE_INT,
    metavar="N",
    help="Training steps. Default: 10000 for a plain network.",
)
@click.option(
    "--seconds",
    type=float,
    metavar="TIME",
    help="Time limit. Default for a restorer: 120, or 25 if self-supervised.",
)
@click.option(
    "--loss",
    type=click.Choice(["squared", "absolute", "rms"]),
    help="The loss function. Default: squared.",
)
@click.option(
    "--validation",
    type=float,
    metavar="FRACTION",
    help="Hold out this fraction, and keep the weights with the lowest loss on it.",
)
@click.option(
    "--checkpoint",
    type=options.PATH,
    metavar="STATE.npz",
    help="Save the training state here, and resume from it if it exists.",
)
@click.option(
    "--optimizer",
    type=click.Choice(["full", "eigenbasis", "diagonal"]),
    help="The variant of Adagrad. Default: eigenbasis with several channels, or else full.",
)
@click.option("--learning-rate", type=float, metavar="RATE", help="Default: the optimizer's own.")
@options.seed
@options.data_range
@options.threads
@options.device
@options.as_json
@options.overwrite
def train(
    inputs: Sequence[Path],
    output: Path,
    degradation: Degradation | None,
    targets: Path | None,
    self_supervised: bool,
    pairing_options: PairingOptions,
    initial_model: str | None,
    layers: str | None,
    window: int | None,
    units: int | None,
    channels: int | None,
    input_channels: int | None,
    skip: bool | None,
    equivariant: bool | None,
    interpolate: bool | None,
    bias: bool | None,
    keep_undamaged: bool | None,
    mode: str | None,
    steps: int | None,
    seconds: float | None,
    loss: Literal["squared", "absolute", "rms"] | None,
    validation: float | None,
    checkpoint: Path | None,
    optimizer: Literal["full", "eigenbasis", "diagonal"] | None,
    learning_rate: float | None,
    seed: int | None,
    data_range: float | None,
    device: str,
    as_json: bool,
    overwrite: bool,
) -> None:
    """Learn to restore images from pairs, from noisy images, or from clean ones.

    With --targets or --self-supervised the result is a restorer, which selects its method by
    validation. With --degrade, --from, or any option of a network's architecture or optimizer, it
    is a plain filter network.

    \b
    Examples:
      maxmorph train dusty/ --targets retouched/ -o restorer.npz
      maxmorph train frames/ --self-supervised -o restorer.npz
      maxmorph train photos/ --degrade pepper:0.5 -o net.npz
      maxmorph train scans/ --from text --degrade text:14 --seconds 60 -o net.npz
    """
    if (degradation is not None) + (targets is not None) + self_supervised != 1:
        raise ValueError(
            "give either --degrade with clean images, --targets with pairs, or --self-supervised "
            "with noisy images"
        )
    get_named_device(device)  # before any file is read
    if checkpoint is not None and checkpoint.resolve() == output.resolve():
        raise ValueError("--checkpoint must name another file than --output")
    architecture: dict[str, Any] = {
        "layers": None if layers is None else [kind.strip() for kind in layers.split(",")],
        "window": window,
        "units": units,
        "channels": channels,
        "input_channels": input_channels,
        "skip": skip,
        "equivariant": equivariant,
        "interpolate": interpolate,
        "bias": bias,
        "mode": mode,
        "keep_undamaged": keep_undamaged,
    }
    architecture = {name: value for name, value in architecture.items() if value is not None}
    if initial_model is not None and architecture:
        raise ArgumentError(
            next(iter(architecture)), "cannot be set with --from, which keeps the architecture"
        )
    net_options = {
        "loss": loss,
        "validation": validation,
        "checkpoint": checkpoint,
        "optimizer": optimizer,
        "learning_rate": learning_rate,
    }
    net_options = {name: value for name, value in net_options.items() if value is not None}
    net_option_names = [*architecture, *net_options, *(["from"] if initial_model else [])]
    if self_supervised and net_option_names:
        raise ArgumentError(net_option_names[0], "cannot be set with --self-supervised")
    net = None
    if degradation is not None or net_option_names:
        net = mm.FilterNet(**architecture) if initial_model is None else _load_net(initial_model)

    images, target_images, paths = _read_training_data(
        inputs,
        targets,
        pairing_options,
        output,
        overwrite,
        None if net is None else net.input_channels,
    )
    arguments: dict[str, Any] = {
        "steps": steps,
        "seconds": seconds,
        "rng": seed,
        "data_range": data_range,
        "device": device,
    }
    with add_paths_to_errors(paths):
        if net is None:
            outcome = _fit_restorer(images, target_images, arguments)
        else:
            arguments |= {"degrade": degradation, **net_options}
            outcome = _fit_net(net, images, target_images, arguments)
    output.parent.mkdir(parents=True, exist_ok=True)
    outcome.model.save(output)
    if as_json:
        print(json.dumps({"images": len(images), **outcome.figures}, indent=2))
    report_result(f"Wrote {output}: {format_count(len(images), 'image')}, {outcome.description}")


class _Outcome(NamedTuple):
    model: mm.FilterNet | mm.Restorer
    figures: dict[str, Any]
    description: str


def _load_net(name: str) -> mm.FilterNet:
    net = mm.load(name)
    if not isinstance(net, mm.FilterNet):
        kind = "an operator" if isinstance(net, mm.WOperator) else "a restorer"
        raise ValueError(f"{name}: --from needs a filter network, and this is {kind}")
    return net


def _read_training_data(
    inputs: Sequence[Path],
    targets: Path | None,
    pairing_options: PairingOptions,
    output: Path,
    overwrite: bool,
    channel_count: int | None,
) -> tuple[list[Array], list[Array] | None, dict[str, list[Path]]]:
    """Return the images, their targets, and the path of each by parameter name."""
    if targets is None:
        paths = [image.path for image in list_inputs(inputs, pairing_options)]
        check_outputs([output], paths, overwrite=overwrite)
        pages = read_inputs(paths, channel_count=channel_count)
        return [page.pixels for page in pages], None, {"images": [page.path for page in pages]}
    pairs = find_pairs(inputs, targets, None, pairing_options)
    check_distinct_targets(pairs)
    check_outputs([output], list_paths(pairs), overwrite=overwrite)
    examples = list(read_examples(pairs, has_labels=False, channel_count=channel_count))
    for pair, page, target, _ in examples:
        if page.pixels.shape != target.shape:
            raise ValueError(
                f"{pair.source} is {format_size(page.pixels)} "
                f"but {pair.target} is {format_size(target)}"
            )
    example_paths = {
        "images": [x.files.source for x in examples],
        "targets": [x.files.target for x in examples],
    }
    return [x.image for x in examples], [x.target for x in examples], example_paths


def _fit_restorer(
    images: list[Array], targets: list[Array] | None, arguments: dict[str, Any]
) -> _Outcome:
    from maxmorph._restorer.model import NO_IMPROVEMENT_MESSAGE

    start = time.perf_counter()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", NO_IMPROVEMENT_MESSAGE)
        restorer = mm.Restorer().fit(images, targets, **arguments)
    seconds, method, scores = time.perf_counter() - start, restorer.method_, restorer.scores_
    if method == "identity":
        report_error(NO_IMPROVEMENT_MESSAGE)
    return _Outcome(
        restorer,
        {"seconds": seconds, "method": method, "validation_psnr": scores},
        f"{seconds:.1f} s, {method}: {scores[method]:.2f} dB in validation, "
        f"where the input has {scores['identity']:.2f} dB",
    )


def _fit_net(
    net: mm.FilterNet, images: list[Array], targets: list[Array] | None, arguments: dict[str, Any]
) -> _Outcome:
    try:
        history = net.fit(images, targets, **arguments)
    except FloatingPointError as error:  # its message offers weights that end with this process
        raise ValueError(
            "training diverged, and no model was written; try a smaller --learning-rate"
        ) from error
    if net.keep_undamaged and targets is not None:
        results = (net(image, data_range=arguments["data_range"]) for image in images)
        if all(map(np.array_equal, results, images)):
            raise ValueError(
                "the network finds no damage in any input, so no model was written; train without "
                "--keep-undamaged"
            )
    step_count, loss = len(history.loss), float(history.loss[-_STEPS_IN_SUMMARY:].mean())
    return _Outcome(
        net,
        {"steps": step_count, "seconds": history.seconds, "mean_squared_error": loss},
        f"{format_count(step_count, 'step')}, {history.seconds:.1f} s, "
        f"mean squared error {loss:.3g} on a scale of 0 to 1",
    )
