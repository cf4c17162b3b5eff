"""The input and output paths of a command, resolved and checked before any work starts."""

import errno
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from maxmorph._io import FORMATS, get_format
from maxmorph._utils.atomic_write import TEMPORARY_PATTERN, remove_stale_temporary_files

_MAX_LISTED_PATHS = 5
# Images without a decoder. They fail with an error instead of being skipped.
_UNSUPPORTED_SUFFIXES = ".heic", ".heif"

# Reasons to skip an entry, in the singular and the plural.
_NOT_AN_IMAGE = "file without an image suffix", "files without an image suffix"
_HIDDEN = "hidden entry", "hidden entries"
_SUBDIRECTORY = "subdirectory (see --recursive)", "subdirectories (see --recursive)"
_LINKED_DIRECTORY = "link to a directory", "links to directories"
_EXISTING_OUTPUT = "input with an existing output", "inputs with existing outputs"


class ImagePath(NamedTuple):
    path: Path
    subdirectory: Path  # of the file, relative to the directory on the command line


@dataclass
class Listing:
    images: list[ImagePath] = field(default_factory=list)
    skipped: Counter[tuple[str, str]] = field(default_factory=Counter)


@dataclass(frozen=True)
class BatchOptions:
    inputs: Sequence[Path]
    output: str  # not a Path, which would drop the trailing slash that marks a directory
    suffix: str | None = None
    recursive: bool = False
    overwrite: bool = False
    resume: bool = False
    palette: Literal["auto", "indices", "colours"] = "auto"


class Job(NamedTuple):
    source: ImagePath
    destination: Path


@dataclass(frozen=True)
class Batch:
    options: BatchOptions
    jobs: Sequence[Job]
    skipped: Counter[tuple[str, str]]


def list_images(
    paths: Iterable[Path], *, recursive: bool = False, output_directory: Path | None = None
) -> Listing:
    """List the files in `paths`, and the images in its directories, except `output_directory`."""
    listing = Listing()
    excluded = None if output_directory is None else os.path.realpath(output_directory)

    def scan_directory(directory: Path, subdirectory: Path) -> Iterator[ImagePath]:
        for path in sorted(directory.iterdir()):
            if path.name.startswith("."):  # includes the ._photo.png that macOS adds to photo.png
                listing.skipped[_HIDDEN] += not path.match(TEMPORARY_PATTERN)
            elif not path.is_dir():
                if _is_image(path):
                    yield ImagePath(path, subdirectory)
                else:
                    listing.skipped[_NOT_AN_IMAGE] += 1
            elif os.path.realpath(path) == excluded:
                continue
            elif not recursive:
                listing.skipped[_SUBDIRECTORY] += 1
            elif path.is_symlink():  # may form a cycle
                listing.skipped[_LINKED_DIRECTORY] += 1
            else:
                yield from scan_directory(path, subdirectory / path.name)

    for path in paths:
        if not path.is_dir():
            path.stat()  # raises for a missing file
            listing.images.append(ImagePath(path, Path()))
        elif images := list(scan_directory(path, Path())):
            listing.images += images
        else:
            hint = "; see --recursive" if listing.skipped[_SUBDIRECTORY] else ""
            raise ValueError(f"{path}: no images in this directory ({', '.join(FORMATS)}){hint}")
    return listing


def find_images(paths: Iterable[Path], *, recursive: bool = False) -> list[Path]:
    """Return the files in `paths`, and the images in its directories."""
    return [image.path for image in list_images(paths, recursive=recursive).images]


def _is_image(path: Path) -> bool:
    suffix = path.suffix.lower()
    has_image_suffix = suffix in FORMATS or suffix in _UNSUPPORTED_SUFFIXES
    return has_image_suffix and (path.is_file() or not path.exists())  # a broken link is an error


def plan_batch(
    options: BatchOptions, *, writes_labels: bool = False, mask_suffix: str | None = None
) -> Batch:
    """Assign each input image its output: `options.output` itself, or a file in that directory.

    With `writes_labels`, PNG replaces a lossy format. Names that end in `mask_suffix` are not
    inputs.
    """
    suffix, output = options.suffix, Path(options.output)
    if writes_labels and suffix and FORMATS[suffix].is_lossy:
        raise ValueError(f"--format {suffix[1:]} is lossy and would corrupt labels; use png or tif")
    if not options.output:
        raise ValueError("--output is empty")

    def get_output_name(path: Path) -> str:
        input_format = FORMATS.get(path.suffix.lower())
        if suffix or input_format is None:
            return path.stem + (suffix or path.suffix)
        if input_format.writer is None:
            return path.stem + ".tif"
        return path.stem + ".png" if writes_labels and input_format.is_lossy else path.name

    listing = list_images(options.inputs, recursive=options.recursive, output_directory=output)
    images = listing.images
    if mask_suffix:
        images = [image for image in images if not image.path.stem.endswith(mask_suffix)]
        if not images:
            raise ValueError(f"every input's name ends in --mask-suffix {mask_suffix}")
    is_single_file = len(options.inputs) == 1 and not options.inputs[0].is_dir()
    # A batch's directory may have a dot in its name. After one input, a dot starts a suffix.
    has_suffix = bool(output.suffix) if is_single_file else output.suffix.lower() in FORMATS
    if output.is_dir() or options.output.endswith(("/", os.sep)) or not has_suffix:
        jobs = [Job(x, output / x.subdirectory / get_output_name(x.path)) for x in images]
        return Batch(options, jobs, listing.skipped)
    if not is_single_file:
        raise ValueError(
            f"{output}: the output of a directory or several files must be a directory"
        )
    output_format = get_format(output, for_writing=True)
    if suffix and output_format is not FORMATS[suffix]:
        raise ValueError(f"{output}: the name does not agree with --format {suffix[1:]}")
    if writes_labels and output_format.is_lossy:
        raise ValueError(f"{output}: a lossy format would corrupt the labels; use .png or .tif")
    return Batch(options, [Job(images[0], output)], listing.skipped)


def prepare_outputs(batch: Batch, other_inputs: Iterable[Path]) -> Batch:
    """Refuse the batch if a write would lose a file, and return it without its finished jobs."""
    options = batch.options
    if options.overwrite and options.resume:
        raise ValueError("give --overwrite to replace outputs or --resume to keep them, not both")
    jobs_by_destination: dict[str, Job] = {}
    for job in batch.jobs:
        # Many file systems ignore case, which cannot be detected without writing.
        first = jobs_by_destination.setdefault(os.path.realpath(job.destination).casefold(), job)
        if first is not job:
            raise ValueError(
                f"{first.source.path} and {job.source.path} would both be written to "
                f"{job.destination}"
            )
    inputs = [*(job.source.path for job in batch.jobs), *other_inputs]
    outputs = [job.destination for job in batch.jobs]
    try:
        check_outputs(outputs, inputs, overwrite=options.overwrite or options.resume)
    except FileExistsError as error:
        raise FileExistsError(f"{error}, or --resume to skip") from None
    if not options.resume:
        return batch
    for directory in {Path(os.path.realpath(path)).parent for path in outputs}:
        remove_stale_temporary_files(directory)
    # Writes are atomic, so an existing output is complete.
    jobs = [job for job in batch.jobs if not job.destination.exists()]
    finished = Counter({_EXISTING_OUTPUT: len(batch.jobs) - len(jobs)})
    return Batch(options, jobs, finished + batch.skipped)


def check_outputs(outputs: Sequence[Path], inputs: Iterable[Path], *, overwrite: bool) -> None:
    """Refuse outputs that are inputs by any name, exist without `overwrite`, or are unwritable."""
    input_ids = {_get_file_id(path) for path in inputs if path.exists()}
    existing = [path for path in outputs if path.exists()]
    for path in existing:
        if _get_file_id(path) in input_ids:
            raise ValueError(f"{path}: the output is also an input; choose another path")
        if not path.is_file():
            raise ValueError(f"{path}: exists and is not a file")
    if existing and not overwrite:
        raise FileExistsError(
            f"{format_paths(existing)}: already exists; use --overwrite to replace"
        )
    for directory in {Path(os.path.realpath(path)).parent for path in outputs}:
        ancestor = next(path for path in (directory, *directory.parents) if path.exists())
        if not ancestor.is_dir():
            raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), ancestor)
        if not os.access(ancestor, os.W_OK | os.X_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES), ancestor)


def _get_file_id(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def format_paths(paths: Sequence[Path]) -> str:
    names = ", ".join(map(str, paths[:_MAX_LISTED_PATHS]))
    remaining_count = len(paths) - _MAX_LISTED_PATHS
    return f"{names} and {remaining_count} more" if remaining_count > 0 else names
