"""`maxmorph learn`."""

import json
import time
from pathlib import Path
from typing import Literal

import click

import maxmorph as mm
from maxmorph.cli import options
from maxmorph.cli.datasets import (
    add_paths_to_errors,
    check_distinct_targets,
    complete_masks,
    find_pairs,
    list_paths,
    read_examples,
)
from maxmorph.cli.file_matching import PairingOptions
from maxmorph.cli.jobs import check_outputs
from maxmorph.cli.terminal import format_count, report_result
from maxmorph.features import FEATURE_CLASSES


def parse_label(text: str) -> float | list[float]:
    values = [float(part) for part in text.split(",")]
    return values[0] if len(values) == 1 else values


@click.command()
@options.paired_inputs
@options.paired_targets
@options.model_output
@options.masks
@options.pairing
@click.option(
    "--ignore-label",
    type=parse_label,
    metavar="VALUE",
    help="The value of unlabelled pixels, such as 0 around scribbles, or a colour R,G,B.",
)
@click.option("--seconds", type=float, metavar="TIME", help="Time budget of the fit.")
@click.option(
    "--features",
    default="auto",
    metavar="NAME,...",
    help=f"auto (the default), or some of {', '.join(FEATURE_CLASSES)}.",
)
@click.option(
    "--window", type=options.POSITIVE_INT, metavar="N", help="Side of the features' window."
)
@click.option(
    "--learner",
    type=click.Choice(["boosting", "forest", "tree"]),
    default="boosting",
    show_default=True,
    help="The kind of tree ensemble.",
)
@click.option(
    "--levels",
    type=click.IntRange(1, 4),
    metavar="N",
    help="Classifiers, each stacked on the previous one's probabilities.",
)
@click.option("--trees", type=int, metavar="N", help="Trees in the last level.")
@click.option("--samples", type=int, metavar="N", help="Training pixels of a level.")
@options.seed
@options.data_range
@options.device
@options.as_json
@options.threads
@options.overwrite
def learn(
    inputs: Path,
    targets: Path,
    output: Path,
    masks: Path | None,
    pairing_options: PairingOptions,
    ignore_label: float | list[float] | None,
    seconds: float | None,
    features: str,
    window: int | None,
    learner: Literal["boosting", "forest", "tree"],
    levels: int | None,
    trees: int | None,
    samples: int | None,
    seed: int | None,
    data_range: float | None,
    device: str,
    as_json: bool,
    overwrite: bool,
) -> None:
    """Learn an operator from images and their labelled versions.

    \b
    Examples:
      maxmorph learn scans/ cleaned/ -o op.npz
      maxmorph learn retinas/ vessels/ --masks fields/ -o op.npz
      maxmorph learn images/ scribbles/ --ignore-label 0 --seconds 20 -o op.npz
    """
    names = features if features == "auto" else [name.strip() for name in features.split(",")]
    operator = mm.WOperator(window, names, learner, levels=levels, trees=trees, samples=samples)
    options.make_device_transfer(device, operator)
    pairs = find_pairs([inputs], targets, masks, pairing_options)
    check_distinct_targets(pairs)
    check_outputs([output], list_paths(pairs), overwrite=overwrite)
    examples = read_examples(pairs, has_labels=True)
    files, pages, labels, label_masks = zip(*examples, strict=True)
    images = [page.pixels for page in pages]
    paths = dict(zip(("inputs", "targets", "masks"), zip(*files, strict=True), strict=True))

    start = time.perf_counter()
    with add_paths_to_errors(paths):
        operator.fit(
            images,
            labels,
            complete_masks(label_masks, images),
            channel_axis=-1 if any(page.band_count > 1 for page in pages) else "auto",
            ignore_label=ignore_label,
            seconds=seconds,
            rng=seed,
            data_range=data_range,
        )
    output.parent.mkdir(parents=True, exist_ok=True)
    operator.save(output)
    for line in operator.summary().splitlines():
        report_result(line)
    elapsed = time.perf_counter() - start
    if as_json:
        results = {"images": len(images), "seconds": elapsed, "importances": operator.importances_}
        print(json.dumps(results, indent=2))
    report_result(f"Wrote {output}: {format_count(len(images), 'image')}, {elapsed:.1f} s")
