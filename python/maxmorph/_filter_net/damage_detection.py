"""Detection of the corrupted pixels that a net with `keep_undamaged` inpaints."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from maxmorph._arrays.data_range import get_default_range, is_signed_data
from maxmorph._arrays.namespace import get_gpu_index
from maxmorph._backend.device import CPU
from maxmorph._filter_net import fringe_detection, local_extrema
from maxmorph._filter_net.array_ops import ArrayOps
from maxmorph._filter_net.plane_ops import FullPlaneOps
from maxmorph._utils.errors import Argument, ArgumentError
from maxmorph._utils.typing import Array

FILLS = ("black", "white")

# These constants define the results of saved nets. A different rule needs a key in the header.
# A square of this side without one intact pixel is image content: at a noise density of 0.9 its
# probability is 5e-11.
_MIN_UNIFORM_REGION_SIZE = 15
# Salt and pepper are equally likely, so a small square in which one exceeds the other by this
# count is image content too.
_SMALL_REGION_SIZE, _MIN_SMALL_REGION_IMBALANCE = 5, 19
_HALO = 15
# So many evenly spaced values rule out most images as bilevel without a full scan.
_BILEVEL_SAMPLE_COUNT = 1021


def check_fills(fills: object) -> tuple[str, ...]:
    if not isinstance(fills, list | tuple) or any(x not in FILLS for x in fills):
        raise ValueError(f"fills must hold 'black', 'white', both or neither, not {fills!r}")
    return tuple(fill for fill in FILLS if fill in fills)


@dataclass(frozen=True)
class DamageDetector:
    """The settings of the detection. Each field is representable in JSON."""

    # Empty for damage of any value, which `residual_gating` finds.
    fills: tuple[str, ...]
    # Whether black and white are the local extrema, or else 0 and `data_range`.
    infers_levels: bool = False
    # A net that replaces the damage by zeros cannot tell it from the middle of signed data.
    requires_unsigned: bool = False
    # Whether the anti-aliased edges of black damage are damage too.
    detects_fringe: bool = False

    @property
    def halo(self) -> int:
        halo = local_extrema.HALO if self.infers_levels else _HALO
        return max(halo, fringe_detection.HALO + 2 * _HALO) if self.detects_fringe else halo

    @property
    def needs_data_range(self) -> bool:
        return "white" in self.fills and not self.infers_levels

    def check_image(self, planes: Array) -> None:
        """Raise if the net does not apply to a whole image. A GPU is not synchronised for this."""
        if get_gpu_index(planes) is not None:
            return
        if self.requires_unsigned and "black" in self.fills and is_signed_data(planes):
            raise ValueError(
                "image has negative pixels, but this net takes zero for black; "
                "mark the damage with missing, or use an equivariant net"
            )
        if not self.infers_levels:
            return
        if self.fills == ("black",) and planes.dtype.kind == "i" and is_signed_data(planes):
            raise ArgumentError(
                "image",
                "has negative integers, so zero is an ordinary value; mark the damage with",
                Argument("missing"),
            )
        if _is_bilevel_page(planes, self.fills):
            raise ArgumentError(
                "image",
                "is bilevel, so its strokes cannot be told from damage; learn an operator "
                "(WOperator, maxmorph learn), or mark the damage with",
                Argument("missing"),
            )

    def exclude_bilevel_images(
        self, mask: Any, planes: Any, ops: FullPlaneOps, dtype: np.dtype[Any] | None = None
    ) -> Any:
        """Clear `mask` in the whole images that `check_image` would refuse, if it could read them.

        No window tells dithering or the finest print from noise, so this rule is not local.
        """
        return mask & ~find_bilevel_images(planes, ops, dtype) if self.infers_levels else mask

    def compute_mask(
        self, planes: Any, data_range: float, ops: FullPlaneOps, dtype: np.dtype[Any] | None = None
    ) -> Any:
        """Return the damaged pixels or, without `fills`, all pixels that may be damaged.

        `dtype` is the image's, if `planes` has been converted.
        """
        if self.infers_levels:
            return _find_extreme_pixels(planes, dtype or planes.dtype, self, ops)
        if len(self.fills) == 2:
            return _find_salt_and_pepper(planes == 0, planes >= data_range, ops)
        is_fill = planes >= data_range if self.needs_data_range else planes == 0
        # An extreme value in a single channel is a saturated colour.
        return is_fill & _remove_uniform_regions(ops.reduce_channels_all(is_fill), ops)


def find_bilevel_images(planes: Any, ops: FullPlaneOps, dtype: np.dtype[Any] | None = None) -> Any:
    """Return a mask, which broadcasts to `planes`, of the images with only black and white."""
    is_nominal = find_nominal_pixels(planes, dtype or planes.dtype)
    is_bilevel = ops.reduce_planes_all(is_nominal, local_extrema.MIN_PAGE_SIZE)
    # The reduction ignores the fourth of four channels, which may be the only one with content.
    return is_bilevel & ops.reduce_channels_all(is_bilevel)


def find_nominal_pixels(image: Any, dtype: np.dtype[Any]) -> Any:
    return (image == 0) | (image == get_default_range(dtype))


def _find_extreme_pixels(
    planes: Any, dtype: np.dtype[Any], detector: DamageDetector, ops: FullPlaneOps
) -> Any:
    fills, extrema = detector.fills, local_extrema.find_local_extrema(planes, ops)
    is_page = local_extrema.find_bilevel_content(extrema, ops)
    if not fills:
        return ~is_page
    step, white = float(dtype.kind != "f"), get_default_range(dtype)

    def find_spikes(fill: str) -> local_extrema.Spikes:
        if fill == "black":
            return local_extrema.find_dark_spikes(extrema, extrema.values == 0, step, ops)
        return local_extrema.find_dark_spikes(extrema.negate(), extrema.values == white, step, ops)

    if len(fills) == 2:
        dark, bright = map(find_spikes, fills)
        is_noisy = local_extrema.find_noisy_windows(dark.evidence | bright.evidence, ops)
        is_impulse = _find_salt_and_pepper(extrema.is_low, extrema.is_high, ops)
        return is_impulse & (is_noisy | dark.lone | bright.lone) & ~is_page

    # Pixels of the nominal value in all channels are damage of any shape, such as blobs and lines.
    is_black = fills == ("black",)
    is_nominal = planes == (0 if is_black else white)
    core = _remove_uniform_regions(ops.reduce_channels_all(is_nominal), ops)
    mask = is_nominal & core
    if is_black and detector.detects_fringe and not ops.is_empty(core):
        fringe = fringe_detection.find_fringe(extrema.values, core, ops)
        mask = mask | _remove_uniform_regions(fringe, ops)
    # Other extreme values are damage only as impulse noise; otherwise they are saturated colours.
    candidates = (extrema.is_low if is_black else extrema.is_high) & ~mask
    if not ops.is_empty(candidates):
        spikes = find_spikes(fills[0])
        is_impulse = local_extrema.find_noisy_windows(spikes.evidence, ops) | spikes.lone
        is_extreme = extrema.is_low if is_black else extrema.is_high
        mask = mask | (_remove_uniform_regions(is_extreme, ops) & is_impulse)
    return mask & ~is_page


def _is_bilevel_page(planes: Array, fills: tuple[str, ...]) -> bool:
    """Return whether `planes` has two values, and strokes that would be taken for damage."""
    sample = planes.flat[:: planes.size // _BILEVEL_SAMPLE_COUNT + 1]
    if len(np.unique(sample)) > 2:
        return False
    is_dark, is_bright = planes == planes.min(), planes == planes.max()
    if not (is_dark ^ is_bright).all():
        return False
    ops = ArrayOps(CPU, "reflect")
    # Dithered images and the finest print are as uncorrelated as noise.
    if planes.min() == 0 and planes.max() == get_default_range(planes.dtype):
        return not ops.is_smaller_than(planes, local_extrema.MIN_PAGE_SIZE)
    classes = [
        x for fill, x in zip(FILLS, (is_dark, is_bright), strict=True) if fill in (fills or FILLS)
    ]
    is_page = local_extrema.find_bilevel_content(local_extrema.find_local_extrema(planes, ops), ops)
    return any((_remove_uniform_regions(pixels, ops) & is_page).any() for pixels in classes)


def _remove_uniform_regions(mask: Any, ops: FullPlaneOps) -> Any:
    return mask & ~_open(mask, _MIN_UNIFORM_REGION_SIZE, ops)


def _open(mask: Any, side: int, ops: FullPlaneOps) -> Any:
    return ops.dilate(ops.erode(mask, side), side)


def _find_salt_and_pepper(is_black: Any, is_white: Any, ops: FullPlaneOps) -> Any:
    is_extreme, sign = is_black | is_white, ops.subtract_masks(is_white, is_black)
    # The sums are integers, so thresholds halfway between two do not depend on rounding.
    is_majority = ops.sum_windows(sign, 2 * _HALO + 1) * sign > 0.5
    is_content = _open(is_extreme, _MIN_UNIFORM_REGION_SIZE, ops) & is_majority
    is_filled = ops.erode(is_extreme, _SMALL_REGION_SIZE)
    imbalance, threshold = (
        ops.sum_windows(sign, _SMALL_REGION_SIZE),
        _MIN_SMALL_REGION_IMBALANCE - 0.5,
    )
    is_content |= is_white & ops.dilate(is_filled & (imbalance >= threshold), _SMALL_REGION_SIZE)
    is_content |= is_black & ops.dilate(is_filled & (imbalance <= -threshold), _SMALL_REGION_SIZE)
    return is_extreme & ~is_content
