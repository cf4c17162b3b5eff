"""`maxmorph degrade`."""

import os

import click
import numpy as np

from maxmorph._data.degradations import Degradation
from maxmorph._io import FORMATS
from maxmorph._utils.typing import Array
from maxmorph.cli import options
from maxmorph.cli.batch import run_batch
from maxmorph.cli.degradation_option import make_degradation_option
from maxmorph.cli.jobs import BatchOptions, plan_batch
from maxmorph.cli.sources import SourcePage


@click.command()
@make_degradation_option(required=True)
@options.batch
@options.seed
@options.data_range
@options.device
@options.threads
def degrade(
    degradation: Degradation,
    batch_options: BatchOptions,
    seed: int | None,
    data_range: float | None,
    device: str,
) -> None:
    """Degrade images, to test a model on them.

    \b
    Examples:
      maxmorph degrade photo.jpg --degrade pepper:0.5 -o damaged.png
      maxmorph degrade photos/ --degrade pepper:0.5 -o damaged/ --format png --seed 0
    """
    batch, to_device = plan_batch(batch_options), options.make_device_transfer(device)
    for job in batch.jobs:
        file_format = FORMATS.get(job.destination.suffix.lower())
        if file_format and file_format.is_lossy:
            raise ValueError(
                f"{job.destination}: {file_format.name} is lossy and would alter the degradation; "
                "name a .png file, or for a directory use --format png"
            )

    def degrade_page(page: SourcePage) -> Array:
        # One random stream for each page and band, so the rest of the batch has no effect.
        spawn_key = (page.page_index, *os.fsencode(page.path.stem))
        if page.band_index is not None:
            spawn_key += (0, page.band_index)  # no file name contains the byte 0
        rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=spawn_key))
        page_range = page.get_data_range(data_range, {})
        return degradation(to_device(page.pixels), rng, data_range=page_range)

    run_batch(batch, degrade_page, "Degrading", result_kind="degradation")
