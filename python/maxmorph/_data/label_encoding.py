"""Encodes label images as class indices, and rejects images that cannot hold labels."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from maxmorph._arrays.dtypes import get_native_dtype
from maxmorph._utils.errors import ArgumentError
from maxmorph._utils.typing import Array
from maxmorph.ndimage import maximum_filter, minimum_filter

MAX_CLASSES = 32
IGNORED = 255  # the index of a value that occurs only outside the masks
_MAX_RINGING = 48  # the largest deviation from 0 or 255 that JPEG ringing causes
_NEIGHBOUR_OFFSETS = [(y, x) for y in range(3) for x in range(3) if (y, x) != (1, 1)]
_ARTEFACT_ADVICE = (
    "JPEG compression, resizing and soft brushes add values to labels: threshold them, and save "
    "them as PNG"
)


def encode_labels(
    images: Sequence[Array], masks: Sequence[Array | None], names: Sequence[str]
) -> tuple[Array, list[Array]]:
    """Return the sorted label values inside `masks`, and each image as uint8 indices into them.

    An image has shape (H, W), or (H, W, C) for colours. `names` identify the images in errors.
    """
    images = _unify_formats(images)
    keys = [_to_sort_keys(image) for image in images]
    keys_by_image, class_keys = [], keys[0].ravel()[:0]
    for image, key, mask, name in zip(images, keys, masks, names, strict=True):
        keys_by_image.append(_find_unique_keys(key if mask is None else key[mask]))
        class_keys = np.unique(np.concatenate([class_keys, keys_by_image[-1]]))
        values = _from_sort_keys(keys_by_image[-1], image)
        if values.dtype.kind == "f" and np.isnan(values).any():
            raise ArgumentError(name, "must not hold NaN; exclude such pixels with a mask")
        if len(class_keys) > MAX_CLASSES:
            raise _make_class_count_error(name, key, len(values), len(class_keys))
        if _has_artefacts(image, key, mask, values):
            raise ArgumentError(
                name, f"has {len(values)} distinct values, some only in specks. {_ARTEFACT_ADVICE}"
            )
    classes = _from_sort_keys(class_keys, images[0])
    _check_foreground_convention(classes, keys_by_image, names)
    return classes, [_to_class_indices(key, class_keys) for key in keys]


def _unify_formats(images: Sequence[Array]) -> list[Array]:
    """Convert label images in mixed formats (bool, grey, RGB) to one dtype and channel count."""
    images = [image.astype(get_native_dtype(image.dtype), copy=False) for image in images]
    numeric_images = [image for image in images if image.dtype != bool]
    if numeric_images and len(numeric_images) < len(images):
        maximum = max(image.max(initial=1) for image in numeric_images)
        images = [image * maximum if image.dtype == bool else image for image in images]
    if len({image.shape[2:] for image in images}) > 1:
        images = [np.atleast_3d(image)[..., :3] for image in images]
        if all((image == image[..., :1]).all() for image in images):
            images = [image[..., 0] for image in images]
        else:
            images = [np.broadcast_to(image, (*image.shape[:2], 3)) for image in images]
    dtype = np.result_type(*{image.dtype for image in images})
    return [image.astype(dtype, copy=False) for image in images]


def _to_sort_keys(image: Array) -> Array:
    """Return one sortable scalar per pixel."""
    if image.ndim == 2:
        return image
    size = image.shape[2] * image.itemsize
    if size > 8:
        return np.ascontiguousarray(image).view(f"V{size}")[..., 0]
    # The channels are reversed, so that little-endian keys sort by the first channel.
    padded = np.zeros((*image.shape[:2], (4 if size <= 4 else 8) // image.itemsize), image.dtype)
    padded[..., : image.shape[2]] = image[..., ::-1]
    return padded.view(np.uint32 if size <= 4 else np.uint64)[..., 0]


def _from_sort_keys(keys: Array, image: Array) -> Array:
    if image.ndim == 2:
        return keys
    colours = keys[:, None].view(image.dtype)[:, : image.shape[2]]
    return colours if keys.dtype.kind == "V" else np.ascontiguousarray(colours[:, ::-1])


def _find_unique_keys(keys: Array) -> Array:
    flat = keys.ravel()  # labels come in runs, so only the start of each run is sorted
    return np.unique(np.concatenate([flat[:1], flat[1:][flat[1:] != flat[:-1]]]))


def _to_class_indices(keys: Array, class_keys: Array) -> Array:
    indices = np.full(keys.shape, IGNORED, np.uint8)
    for index, key in enumerate(class_keys):
        indices -= (keys == key) * np.uint8(IGNORED - index)
    return indices


def _count_equal_neighbours(keys: Array) -> Array:
    """Return how many of each pixel's eight neighbours have its value."""
    padded, (height, width) = np.pad(keys, 1, "edge"), keys.shape
    counts = np.zeros(keys.shape, np.uint8)
    for y, x in _NEIGHBOUR_OFFSETS:
        counts += padded[y : y + height, x : x + width] == keys
    return counts


def _has_artefacts(image: Array, keys: Array, mask: Array | None, values: Array) -> bool:
    """Return whether a black and white image has JPEG ringing or anti-aliased edges.

    Both put their extra values in specks, whereas even a line of one pixel's width gives each of
    its pixels two equal neighbours.
    """
    if image.dtype != np.uint8 or len(values) < 4:
        return False
    grey = image if image.ndim == 2 else image[..., :3].max(-1)
    is_extra = (grey != 0) & (grey != 255)
    if mask is not None:
        is_extra &= mask
    colours = values.reshape(len(values), -1)[:, :3]
    is_dark, is_light = colours.max(1) < _MAX_RINGING, colours.min(1) > 255 - _MAX_RINGING
    if not ((is_dark | is_light).all() and is_dark.sum() > 1 and is_light.sum() > 1):
        if len(values) < 5 or np.ptp(colours) < 255 or is_extra.mean() > 0.25:
            return False
        # Thin strokes have no white core, so some grey pixels have no lighter neighbour.
        is_between = (minimum_filter(grey, 5) < grey) & (maximum_filter(grey, 5) > grey)
        if np.count_nonzero(is_extra & is_between) <= 0.8 * np.count_nonzero(is_extra):
            return False
    is_speck = _count_equal_neighbours(keys)[is_extra] < 2
    return bool(2 * np.count_nonzero(is_speck) > is_speck.size)


def _make_class_count_error(name: str, keys: Array, count: int, total: int) -> ArgumentError:
    problem = f"has {count} distinct values"
    if total > count:
        problem += f", which makes {total} with the images before it"
    problem += f", but at most {MAX_CLASSES} classes are supported."
    # In an instance mask nearly every value has a solid region; artefacts and photos have few.
    solid_count = len(_find_unique_keys(keys[_count_equal_neighbours(keys) >= 5]))
    if keys.dtype.kind != "f" and count > 2 and solid_count > 0.8 * count:
        return ArgumentError(
            name,
            f"{problem} It looks like an instance mask, with one value per object: give all "
            "objects of a class one value, as in `labels > 0`",
        )
    return ArgumentError(name, f"{problem} {_ARTEFACT_ADVICE}")


def _check_foreground_convention(
    classes: Array, keys_by_image: list[Array], names: Sequence[str]
) -> None:
    """Reject, for example, labels 0/1 in some images and 0/255 in all the others."""
    if classes.tolist() not in ([0, 1, 255], [0, 1, 65535], [0, 255, 65535]):
        return
    has_low, has_high = ([value in keys for keys in keys_by_image] for value in classes[1:])
    if not any(low and high for low, high in zip(has_low, has_high, strict=True)):
        raise ArgumentError(
            names[has_low.index(True)],
            f"marks pixels with {classes[1]} and",
            names[has_high.index(True)],
            f"with {classes[2]}; if that is one class, use one value",
        )
