"""Image and model files. Each codec imports its library on first use, to keep start-up short."""

from maxmorph._io.formats import FORMATS, get_format, open_image, write_pages
from maxmorph._io.image_io import imread, imwrite
from maxmorph._io.record import ImageRecord, Metadata

__all__ = [
    "FORMATS",
    "ImageRecord",
    "Metadata",
    "get_format",
    "imread",
    "imwrite",
    "open_image",
    "write_pages",
]
