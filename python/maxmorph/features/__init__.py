"""Local features for `WOperator`. Each is a few uint8 maps, read at the pixels of a window."""

from maxmorph.features._base import Feature
from maxmorph.features._filter_banks import Gabor, Gradient, Hessian, Lines, Texture
from maxmorph.features._morphological import Contrast, Profile
from maxmorph.features._transforms import Detail, Difference, Smoothed, Standardised
from maxmorph.features._windows import LBP, Fourier, Moments, Raw

__all__ = [
    "LBP",
    "Contrast",
    "Detail",
    "Difference",
    "Feature",
    "Fourier",
    "Gabor",
    "Gradient",
    "Hessian",
    "Lines",
    "Moments",
    "Profile",
    "Raw",
    "Smoothed",
    "Standardised",
    "Texture",
]

# The names that `WOperator(features=...)` accepts in place of objects.
FEATURE_CLASSES: dict[str, type[Feature]] = {
    "raw": Raw,
    "lbp": LBP,
    "moments": Moments,
    "fourier": Fourier,
    "gabor": Gabor,
    "gradient": Gradient,
    "hessian": Hessian,
    "lines": Lines,
    "texture": Texture,
    "contrast": Contrast,
    "profile": Profile,
    "smoothed": Smoothed,
    "difference": Difference,
    "detail": Detail,
    "standardised": Standardised,
}
