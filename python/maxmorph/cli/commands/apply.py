"""`maxmorph apply`."""

import dataclasses
import functools
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import numpy as np

import maxmorph as mm
from maxmorph._arrays.namespace import to_host
from maxmorph._io import FORMATS
from maxmorph._utils.typing import Array
from maxmorph.cli import options
from maxmorph.cli.batch import run_batch
from maxmorph.cli.datasets import MaskFile
from maxmorph.cli.file_matching import match_files
from maxmorph.cli.jobs import BatchOptions, plan_batch
from maxmorph.cli.sources import SourcePage
from maxmorph.cli.terminal import report_error, report_result

if TYPE_CHECKING:
    from typing import TypeIs


@click.command()
@options.model
@options.batch
@click.option(
    "--missing",
    type=options.PATH,
    metavar="PATH",
    help="For a network: masks that are zero where pixels are known; one file, or a directory.",
)
@options.masks
@options.mask_suffix
@click.option(
    "--probabilities",
    is_flag=True,
    help="For an operator: write a float32 TIFF with one band of probabilities for each class.",
)
@options.data_range
@options.device
@options.threads
def apply(
    model: str,
    batch_options: BatchOptions,
    missing: Path | None,
    masks: Path | None,
    mask_suffix: str | None,
    probabilities: bool,
    data_range: float | None,
    device: str,
) -> None:
    """Restore images with a network or a restorer, or label them with an operator.

    \b
    Examples:
      maxmorph apply denoise noisy.png -o restored.png
      maxmorph apply op.npz scans/ -o cleaned/ --format tif
    """
    loaded = mm.load(model)
    is_operator = _is_operator(loaded)
    to_device = options.make_device_transfer(device, loaded)
    if is_operator and missing is not None:
        raise ValueError("--missing is for filter networks; an operator takes --masks")
    if missing is not None and not isinstance(loaded, mm.FilterNet):
        raise ValueError("--missing is for filter networks; a restorer finds the damage itself")
    if not is_operator and masks is not None:
        raise ValueError("--masks is for operators; a filter network takes --missing")
    if probabilities and not is_operator:
        raise ValueError("--probabilities is only for operators")
    if probabilities and batch_options.suffix is None:
        is_file = Path(batch_options.output).suffix.lower() in FORMATS
        batch_options = dataclasses.replace(batch_options, suffix=None if is_file else ".tif")
    batch = plan_batch(batch_options, writes_labels=is_operator, mask_suffix=mask_suffix)

    mask_paths: dict[Path, Path] = {}
    open_mask = functools.lru_cache(maxsize=4)(
        functools.partial(MaskFile, marks_missing=not is_operator)
    )
    if location := masks or missing:
        sources = [job.source for job in batch.jobs]
        partners = match_files(
            sources,
            location,
            recursive=batch_options.recursive,
            suffix=mask_suffix,
            allow_unused=True,
        )
        mask_paths = dict(zip((source.path for source in sources), partners, strict=True))
        open_mask(partners[0])  # an invalid mask that all inputs share is reported once

    def read_mask(page: SourcePage) -> Array | None:
        return open_mask(mask_paths[page.path]).read_mask(page) if mask_paths else None

    pixel_counts = Counter[str]()

    def transform_page(page: SourcePage) -> Array:
        mask = read_mask(page)
        arguments: dict[str, Any] = {
            "data_range": page.get_data_range(data_range, loaded.data_ranges),
            "channel_axis": page.channel_axis,
        }
        if not _is_operator(loaded):
            if mask is not None:
                arguments["missing"] = to_device(mask)
            result = to_host(loaded(to_device(page.pixels), **arguments))
            pixel_counts.update(_count_changed_pixels(page.pixels, result))
            return result
        if probabilities:
            return loaded.predict_proba(page.pixels, mask, **arguments)
        return _to_storable_dtype(loaded(page.pixels, mask, **arguments), loaded.classes_)

    run_batch(
        batch,
        transform_page,
        "Labelling" if is_operator else "Filtering",
        result_kind="labels" if is_operator else "restoration",
        other_inputs=mask_paths.values(),
        channel_count=getattr(loaded, "input_channels", None),
        get_filled_mask=read_mask,
    )
    if pixel_counts["all"]:
        # What a detection changed is a result, and not only progress, so a pipe gets it too.
        report = report_error if missing is None and _detects_damage(loaded) else report_result
        report(f"changed {100 * pixel_counts['changed'] / pixel_counts['all']:.3g}% of the pixels")


def _detects_damage(model: Any) -> bool:
    return model.keep_undamaged if isinstance(model, mm.FilterNet) else model.detector_ is not None


def _count_changed_pixels(image: Array, result: Array) -> dict[str, int]:
    is_changed = image != result
    if image.dtype.kind == "f":
        is_changed &= ~(np.isnan(image) & np.isnan(result))
    if is_changed.ndim > 2:  # much faster than any() over a short last axis
        is_changed = functools.reduce(np.logical_or, np.moveaxis(is_changed, -1, 0))
    return {"changed": int(np.count_nonzero(is_changed)), "all": is_changed.size}


def _to_storable_dtype(labels: Array, classes: Array) -> Array:
    """Convert boolean and 64-bit labels, which few file formats support."""
    if labels.dtype == bool:
        return labels * np.uint8(255)
    if labels.dtype.kind in "iu" and labels.itemsize > 2 and classes.min() >= 0:
        return labels.astype(np.min_scalar_type(classes.max()))
    return labels


def _is_operator(model: object) -> "TypeIs[mm.WOperator]":
    """`isinstance` would import the operator package, which takes 25 ms."""
    return hasattr(model, "predict_proba")
