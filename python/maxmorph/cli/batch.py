"""Reading, transforming and writing many files concurrently."""

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path
from typing import Literal

import click
import numpy as np
from click.globals import push_context

from maxmorph._arrays.namespace import to_host
from maxmorph._backend.cpu_runtime import get_num_threads
from maxmorph._io import ImageRecord, get_format, pixels, write_pages
from maxmorph._utils.futures import wait_for_result
from maxmorph._utils.typing import Array
from maxmorph.cli.jobs import Batch, Job, prepare_outputs
from maxmorph.cli.sources import SourcePage, open_source
from maxmorph.cli.terminal import (
    USER_ERRORS,
    format_count,
    format_error,
    prefix_errors,
    report_error,
    report_result,
    track_progress,
)

type Transform = Callable[[SourcePage], Array]
# How a result relates to its input, which decides how it is stored:
# selection: values of the input. erasure: the same, or zero. difference: their differences.
# restoration: new values on the input's scale. degradation: the same, also outside a palette.
# labels: class labels or probabilities.
type ResultKind = Literal[
    "selection", "erasure", "difference", "restoration", "degradation", "labels"
]

_MORPHOLOGICAL_KINDS = "selection", "erasure", "difference"
# The total size of the files in progress. Decoded, they are several times as large.
_MAX_CONCURRENT_BYTES = 2**26


def run_batch(
    batch: Batch,
    transform: Transform,
    activity: str,
    *,
    result_kind: ResultKind = "restoration",
    other_inputs: Iterable[Path] = (),
    channel_count: int | None = None,
    get_filled_mask: Callable[[SourcePage], Array | None] = lambda _: None,
) -> None:
    """Stream every page of every job through `transform`, and continue after a file that fails.

    Worker threads decode and encode concurrently. They call `transform` one at a time, because the
    kernels use all threads. A restoration or degradation gets each band of a page separately,
    unless there are `channel_count` of them. Nodata pixels keep their values outside
    `get_filled_mask(page)`. `other_inputs` are protected from being overwritten.
    """
    batch = prepare_outputs(batch, other_inputs)
    selects_values = result_kind in _MORPHOLOGICAL_KINDS
    takes_all_bands = result_kind == "labels"
    transform_lock, is_cancelled = threading.Lock(), threading.Event()

    def transform_page(page: SourcePage) -> ImageRecord:
        with prefix_errors(page.path):
            with transform_lock:
                if is_cancelled.is_set():
                    raise CancelledError
                is_stack = page.file.slice_count > 1 or (
                    page.may_have_slices and channel_count == 1
                )
                is_whole = selects_values or (takes_all_bands and not is_stack)
                bands = [page] if is_whole else page.split_bands(channel_count)
                results = [to_host(transform(band)) for band in bands]
                filled_mask = None if page.invalid_mask is None else get_filled_mask(page)
            result = results[0] if len(results) == 1 else np.dstack(results)
            return _store_result(page, result, result_kind, filled_mask)

    def run_job(job: Job) -> set[str] | str:
        """Return the names of the metadata that was not written, or an error message."""
        path, palette = job.source.path, batch.options.palette
        try:
            with open_source(path, palette=palette, selects_values=selects_values) as file:
                pages: Iterator[ImageRecord] = map(transform_page, file.iterate_pages())
                pages = itertools.chain([next(pages)], pages)  # a refusal creates no directory
                job.destination.parent.mkdir(parents=True, exist_ok=True)
                return write_pages(job.destination, pages, file.series, path)
        except USER_ERRORS as error:
            return format_error(error)

    failure_count, reported_names = 0, set[str]()
    executor = ThreadPoolExecutor(
        _get_worker_count(batch), initializer=push_context, initargs=(click.get_current_context(),)
    )
    try:
        futures = [(job, executor.submit(run_job, job)) for job in batch.jobs]
        for job, future in track_progress(futures, activity):
            outcome = wait_for_result(future)
            if isinstance(outcome, str):
                report_error(outcome)
                failure_count += 1
            elif names := outcome - reported_names:
                reported_names |= names
                _report_lost_metadata(job, names, len(batch.jobs))
    finally:
        is_cancelled.set()
        executor.shutdown(cancel_futures=True)
    _report_summary(batch, failure_count)
    if failure_count:
        raise click.exceptions.Exit(1)


def _store_result(
    page: SourcePage, result: Array, kind: ResultKind, filled_mask: Array | None
) -> ImageRecord:
    record, file = page.record, page.file
    # All pages of a series need one dtype and sample count, so the first cannot decide by its data.
    is_independent = file.page_count == 1 or (
        record.metadata.palette is None
        and record.metadata.colour_model != "cmyk"
        and all(series.kind == "plain" for series in file.series[:2])
    )
    if kind == "labels":
        if file.slice_count > 1 and result.shape[2] != file.slice_count:
            raise ValueError(
                "its slices are stored as the samples of a pixel, so they cannot hold colour "
                "labels or probabilities; save it with photometric='minisblack'"
            )
        return pixels.replace_with_labels(
            record, result, allows_bilevel=is_independent, keeps_roles=file.slice_count > 1
        )
    if kind == "difference":
        record = pixels.discard_value_metadata(record)
    if page.interpretation == "colours" and kind != "degradation":
        entries = file.find_label_entries(record)
        if entries is not None and record.samples.shape[2] == 1:
            return pixels.replace_with_nearest_entries(record, result, entries)
    layout: pixels.Layout = "stored" if kind in _MORPHOLOGICAL_KINDS else "general"
    return pixels.replace_pixels(
        record,
        result,
        page.interpretation,
        filled_mask=filled_mask,
        layout="adaptive" if is_independent else layout,
        allows_nodata=kind == "erasure",
    )


def _report_lost_metadata(job: Job, names: set[str], job_count: int) -> None:
    scope = " (reported for the first such file only)" if job_count > 1 else ""
    format_name = get_format(job.destination).name
    report_error(
        f"{job.destination}: not written to {format_name}: {', '.join(sorted(names))}{scope}"
    )


def _get_worker_count(batch: Batch) -> int:
    paths = [job.source.path for job in batch.jobs]
    largest_size = max((path.stat().st_size for path in paths if path.exists()), default=0)
    # Half of the workers are usually waiting for fsync.
    return 1 + min(2 * get_num_threads(), _MAX_CONCURRENT_BYTES // (largest_size + 1))


def _report_summary(batch: Batch, failure_count: int) -> None:
    """Print the closing line. A pipe gets it only if something failed or was skipped."""
    jobs, skipped = batch.jobs, +batch.skipped
    if failure_count:
        summary = f"{failure_count} of {format_count(len(jobs), 'file')} failed"
    else:
        location = jobs[0].destination if len(jobs) == 1 else Path(batch.options.output)
        summary = f"Wrote {format_count(len(jobs), 'file')}: {location}"
    if skipped:
        reasons = ", ".join(format_count(count, *nouns) for nouns, count in skipped.items())
        report_error(f"{summary}; skipped {skipped.total()}: {reasons}")
    elif not failure_count:
        report_result(summary)
    elif len(jobs) > 1:
        report_error(summary)
