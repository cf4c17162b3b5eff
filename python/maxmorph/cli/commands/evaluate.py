"""`maxmorph eval`."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import numpy as np

import maxmorph as mm
from maxmorph._arrays.namespace import to_host
from maxmorph._diagnostics import plots
from maxmorph._utils.typing import Array
from maxmorph.cli import options
from maxmorph.cli.datasets import (
    Example,
    add_paths_to_errors,
    complete_masks,
    find_pairs,
    format_size,
    list_paths,
    read_examples,
)
from maxmorph.cli.file_matching import PairingOptions
from maxmorph.cli.jobs import check_outputs
from maxmorph.cli.terminal import escape_control_characters, prefix_errors

type Scores = dict[str, float]


@click.command("eval")
@options.model
@options.paired_inputs
@options.paired_targets
@options.masks
@options.pairing
@click.option(
    "--positive",
    metavar="LABEL",
    help="The positive class, such as 0 or 255,0,0. Default: the rarest.",
)
@click.option(
    "--pictures",
    type=options.PATH,
    metavar="DIRECTORY",
    help="Write the input, result, target and error side by side.",
)
@options.overwrite
@options.as_json
@options.device
@options.data_range
@options.threads
def evaluate(
    model: str,
    inputs: Path,
    targets: Path,
    masks: Path | None,
    pairing_options: PairingOptions,
    positive: str | None,
    pictures: Path | None,
    overwrite: bool,
    as_json: bool,
    device: str,
    data_range: float | None,
) -> None:
    """Score a model against targets.

    An operator gets error, precision, recall and F1; a filter network or a restorer gets
    PSNR, beside the input's.

    \b
    Examples:
      maxmorph eval op.npz scans/ cleaned/
      maxmorph eval pepper damaged/ photos/ --json
    """
    loaded, pairs = mm.load(model), find_pairs([inputs], targets, masks, pairing_options)
    is_operator = isinstance(loaded, mm.WOperator)
    to_device = options.make_device_transfer(device, loaded)
    if positive is not None and not is_operator:
        raise ValueError("--positive is for operators, and this model restores images")
    label = None if positive is None else _parse_label(positive)
    input_paths = list_paths(pairs)
    if pictures is not None:
        picture_paths = [_get_picture_path(pictures, inputs, pair.source, 0) for pair in pairs]
        check_outputs(picture_paths, input_paths, overwrite=overwrite)
    names = []

    def generate_results() -> Iterator[tuple[Example, Array]]:
        for example in read_examples(
            pairs,
            has_labels=is_operator,
            activity="Scoring",
            channel_count=getattr(loaded, "input_channels", None),
        ):
            source = example.files.source
            if example.mask is not None and not example.mask.any():
                raise ValueError(
                    f"{example.files.mask or source}: it is all black or nodata, so nothing "
                    f"can be scored"
                )
            page_range = example.page.get_data_range(data_range, loaded.data_ranges)
            with prefix_errors(source):
                result = to_host(
                    loaded(
                        to_device(example.image),
                        data_range=page_range,
                        channel_axis=example.page.channel_axis,
                    )
                )
            names.append(str(source))
            yield example, result
            if pictures is not None:  # after the yield, whose consumer checks the shapes
                path = _get_picture_path(pictures, inputs, source, example.page.page_index)
                check_outputs([path], input_paths, overwrite=overwrite)
                _write_comparison(path, example, result, is_operator)

    header = {}
    if isinstance(loaded, mm.WOperator):
        image_scores, totals, header["positive"] = _score_labels(
            generate_results(), label, model, loaded.classes_
        )
    else:
        image_scores = [_score_restoration(*item, data_range) for item in generate_results()]
        totals = {}
    totals["mean"] = {
        key: float(np.mean([scores[key] for scores in image_scores])) for key in image_scores[0]
    }

    rows = list(zip(names, image_scores, strict=True))
    if as_json:
        images = [{"file": name, **_replace_infinity(scores)} for name, scores in rows]
        summary = {name: _replace_infinity(scores) for name, scores in totals.items()}
        print(json.dumps({**header, "images": images, **summary}, indent=2))
    else:
        if header:
            print(f"The positive label is {header['positive']}.")
        print("".join(f"{key:>11}" for key in image_scores[0]))
        for name, scores in *rows, *totals.items():
            columns = "".join(f"{value:11.4f}" for value in scores.values())
            print(columns, escape_control_characters(name), sep="  ")


def _get_picture_path(directory: Path, inputs: Path, source: Path, page_index: int) -> Path:
    subdirectory = source.parent.relative_to(inputs) if inputs.is_dir() else Path()
    page_suffix = f"-{page_index + 1}" if page_index else ""
    return directory / subdirectory / f"{source.stem}{page_suffix}.png"


def _write_comparison(path: Path, example: Example, result: Array, has_labels: bool) -> None:
    with add_paths_to_errors({"target": [example.files.target]}):
        row = plots.make_comparison_image(
            example.image, result, example.target, example.mask, has_labels
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    mm.imwrite(path, row)


def _parse_label(text: str) -> Any:
    try:
        numbers = [float(part) for part in text.split(",")]
    except ValueError:
        raise ValueError(f"--positive must be a number or R,G,B, got {text!r}") from None
    return numbers[0] if len(numbers) == 1 else numbers


def _score_labels(
    results: Iterator[tuple[Example, Array]], positive: Any, model: str, classes: Array
) -> tuple[list[Scores], dict[str, Scores], Any]:
    """Return the scores of each image, the pooled scores and the positive label."""
    rows = [(result, x.target, x.mask, x.files.target) for x, result in results]
    predictions, targets, masks, paths = zip(*rows, strict=True)
    with add_paths_to_errors({"target": paths, "result": [model] * len(paths)}):
        confusion = mm.metrics.confusion(predictions, targets, complete_masks(masks, targets))
    if len(confusion.classes) > len(classes):
        index = np.count_nonzero(confusion.counts.sum(2), axis=1).argmax()
        raise ValueError(
            f"the operator has the labels {classes.tolist()}, but with {paths[index]} and the "
            f"other targets there are {confusion.classes.tolist()}"
        )
    class_index = confusion.find_positive_index(positive)
    per_image, pooled = confusion.scores(positive, per_image=True), confusion.scores(positive)
    return (
        [{key: float(values[i]) for key, values in per_image.items()} for i in range(len(paths))],
        {"pooled": {key: float(values[0]) for key, values in pooled.items()}},
        confusion.classes[class_index].tolist() if class_index >= 0 else positive,
    )


def _score_restoration(example: Example, result: Array, data_range: float | None) -> Scores:
    files, page, target, mask = example
    if result.shape != target.shape:
        raise ValueError(
            f"{files.source} is {format_size(result)} but {files.target} is {format_size(target)}"
        )
    scored = ... if mask is None else mask
    with prefix_errors(files.target):
        return {
            "psnr": mm.metrics.psnr(result[scored], target[scored], data_range),
            "input_psnr": mm.metrics.psnr(page.pixels[scored], target[scored], data_range),
        }


def _replace_infinity(scores: Scores) -> dict[str, float | None]:
    """JSON has no infinity, which is the PSNR of equal images."""
    return {key: value if math.isfinite(value) else None for key, value in scores.items()}
