"""A learned detector of sparse damage, such as dust or a date stamp.

Such damage is an overlay: `before = after + opacity * (colour - after)`. It reduces a pixel's
distance from the overlay colour and keeps its direction from that colour, so the trees get these
polar coordinates in place of RGB.
"""

from dataclasses import dataclass

import numpy as np

from maxmorph._utils.typing import Array
from maxmorph._w_operator.model import WOperator

# Keeps the direction stable where the distance is nearly zero.
_MIN_DISTANCE = 0.03


@dataclass(frozen=True, eq=False)
class OverlayDetector:
    operator: WOperator
    # (overlay count, channel count), on the scale of `normalize_intensity`.
    overlay_colours: Array
    # The intensities, as fractions of the data range, that are mapped to 0 and 1.
    intensity_window: tuple[float, float]
    # Pixels up to this probability are known to the inpainting net, and do not change.
    threshold: float = 0.1
    # From this probability on the inpainted value replaces the pixel; below it, they are blended.
    saturation: float = 0.5

    def compute_probability(self, planes: Array) -> Array:
        """Return the probability of damage, (..., 1 or C, H, W), for planes (..., C, H, W)."""
        normalized = normalize_intensity(planes, self.intensity_window)
        if self.overlay_colours.shape[1] == 1:
            normalized = normalized[..., None, :, :]
        coordinates = compute_overlay_coordinates(normalized, self.overlay_colours)
        probability: Array = self.operator.predict_proba(coordinates, channel_axis=-3)[..., 1]
        return probability if self.overlay_colours.shape[1] == 1 else probability[..., None, :, :]

    def compute_blend_weights(self, probability: Array) -> Array:
        weights: Array = np.minimum(probability / self.saturation, 1)
        return weights * (probability > self.threshold)


def normalize_intensity(planes: Array, intensity_window: tuple[float, float]) -> Array:
    low, high = intensity_window
    normalized: Array = ((planes - low) / (high - low)).astype(np.float32, copy=False)
    return np.nan_to_num(normalized, copy=False, posinf=1, neginf=0)


def compute_overlay_coordinates(planes: Array, overlay_colours: Array) -> Array:
    """Return uint8 planes (..., overlay count * C, H, W), for C = 1 or 3.

    Of the C coordinates of each overlay colour, the first is the distance.
    """
    coordinates = []
    for colour in overlay_colours:
        offsets = list(np.moveaxis(colour[:, None, None] - planes, -3, 0))
        distance = np.sqrt(sum(offset * offset for offset in offsets))
        coordinates.append(distance / len(offsets) ** 0.5)
        if len(offsets) > 1:
            red, green, blue = offsets
            coordinates.append(0.5 + (red - blue) / (2 * (distance + _MIN_DISTANCE)))
            coordinates.append(0.5 + (2 * green - red - blue) / (3.4 * (distance + _MIN_DISTANCE)))
    quantized: Array = np.rint(255 * np.stack(coordinates, -3).clip(0, 1)).astype(np.uint8)
    return quantized
