"""The `--degrade` option."""

import re
from collections.abc import Callable

import click

import maxmorph as mm
from maxmorph._data.degradations import Degradation
from maxmorph.cli.options import Decorator


def _parse_interval(text: str, expected: str, example: str) -> float | tuple[float, float]:
    try:
        low, *high = map(float, re.split(r"(?<![eE])-", text, maxsplit=1))
    except ValueError:
        raise ValueError(f"expected {expected}, or a range such as {example}") from None
    return (low, high[0]) if high else low


def _parse_probability(text: str) -> float | tuple[float, float]:
    return _parse_interval(text, "a probability such as 0.5", "0.5-0.875")


def _parse_text_overlay(text: str) -> mm.Text:
    size, _, font = text.partition(",")
    return mm.Text(font or None, _parse_interval(size, "a size such as 24", "10-32"))


# The name before the colon -> the parser of the text after it.
_PARSERS: dict[str, Callable[[str], Degradation]] = {
    "pepper": lambda text: mm.Pepper(_parse_probability(text)),
    "salt": lambda text: mm.Salt(_parse_probability(text)),
    "salt-and-pepper": lambda text: mm.SaltAndPepper(_parse_probability(text)),
    "impulse": lambda text: mm.RandomImpulse(_parse_probability(text)),
    "text": _parse_text_overlay,
    "gaussian": lambda text: mm.GaussianNoise(
        _parse_interval(text, "a sigma such as 0.1", "0-0.2")
    ),
    "poisson": lambda text: mm.PoissonNoise(_parse_interval(text, "a peak such as 30", "10-100")),
    "jpeg": lambda text: mm.JpegCompression(_parse_interval(text, "a quality such as 10", "10-50")),
    "blur": lambda text: mm.GaussianBlur(_parse_interval(text, "a radius such as 1.5", "0.5-2")),
}


def _parse_composition(text: str) -> Degradation:
    # A plus sign separates only before a name, since an exponent or a font's name may have one.
    first, *others = map(_parse_degradation, re.split(r"\+(?=[a-z-]+:)", text))
    return sum(others, first)


def _parse_degradation(text: str) -> Degradation:
    name, _, arguments = text.partition(":")
    if name not in _PARSERS:
        raise ValueError(f"{name!r} is not one of {', '.join(_PARSERS)}")
    try:
        return _PARSERS[name](arguments)
    except ValueError as error:
        raise ValueError(f"{text}: {error}") from error


def make_degradation_option(*, required: bool) -> Decorator:
    """Return the option, which passes `degradation`."""
    return click.option(
        "--degrade",
        "degradation",
        type=_parse_composition,
        required=required,
        metavar="NAME:ARGS",
        help="The degradation: pepper:P, salt:P, salt-and-pepper:P or impulse:P for a fraction P "
        "of the pixels, text:SIZE[,FONT], gaussian:SIGMA as a fraction of the data range, "
        "poisson:PEAK, jpeg:QUALITY or blur:RADIUS. Join several with +. A range such as "
        "0.5-0.875 is sampled for each image.",
    )
