"""The container of a saved model: one .npz with arrays and a JSON header, and no pickle."""

import json
import os
from collections.abc import Mapping
from io import BytesIO
from typing import Any

import numpy as np

from maxmorph._utils.atomic_write import open_atomic
from maxmorph._utils.typing import Array, StrPath

# The version that is written for each value of header["model"]. Every earlier one is readable.
FORMAT_VERSIONS = {
    "FilterNet": 2,
    "checkpoint": 2,
    "Restorer": 1,
    "WOperator": 3,
}
MAX_UNPACKED_BYTES = 2**30
MAX_PARAMETERS = MAX_UNPACKED_BYTES // 8  # so that whatever is saved can be opened


def is_model_path(path: StrPath) -> bool:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a name or a path, not {type(path).__name__}")
    return os.fspath(path).lower().endswith(".npz")


def write_archive(path: StrPath, header: Mapping[str, Any], arrays: Mapping[str, Any]) -> None:
    if not is_model_path(path):
        raise ValueError(f"path must end in .npz, not {os.fspath(path)!r}")
    text = json.dumps({"format_version": FORMAT_VERSIONS[header["model"]], **header})
    with open_atomic(path) as file:
        np.savez(file, header=np.array(text), **arrays)


def read_archive(path: StrPath) -> tuple[dict[str, Any], dict[str, Array]]:
    """Return a file's header and arrays; a ValueError gives the cause without the file's name."""
    import zipfile

    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                if sum(entry.file_size for entry in archive.infolist()) > MAX_UNPACKED_BYTES:
                    raise ValueError(f"it unpacks to more than {MAX_UNPACKED_BYTES} bytes")
                # Each entry is read to its end, so that its checksum is verified.
                arrays = {
                    name.removesuffix(".npy"): np.lib.format.read_array(BytesIO(archive.read(name)))
                    for name in archive.namelist()
                }
        except MemoryError:
            raise
        except Exception as error:  # damage surfaces from zipfile, zlib and NumPy as many types
            raise ValueError(f"it is damaged or no .npz archive ({error})") from error
    try:
        header = json.loads(str(arrays.pop("header")))
    except (KeyError, ValueError, RecursionError):
        header = None
    if not isinstance(header, dict) or "format_version" not in header:
        raise ValueError("it has no maxmorph header")
    check_version(header)
    return header, arrays


def check_version(header: Mapping[str, Any]) -> None:
    """Raise if the model type's `format_version` is unknown."""
    version, latest = header["format_version"], FORMAT_VERSIONS.get(str(header.get("model")))
    # The caller reports an unknown model type, since it knows which types it accepts.
    if latest is not None and version not in range(1, latest + 1):
        raise ValueError(
            f"it has format version {version!r}, and this maxmorph reads {header['model']} files "
            f"up to version {latest}; upgrade maxmorph"
        )
