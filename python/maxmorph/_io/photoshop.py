"""Photoshop's image resources, which a JPEG segment or a TIFF tag holds."""

JPEG_PREFIX = b"Photoshop 3.0\0"
_SIGNATURE = b"8BIM"
_THUMBNAIL_IDS = 1033, 1036


def remove_thumbnail_resources(resources: bytes) -> bytes:
    """Remove the previews, which show the image before it was filtered.

    A resource is a signature, a 16-bit ID, a Pascal string, a 32-bit size and the data. The string
    and the data are padded to an even length. Bytes after the last complete resource are kept.
    """
    parts, start = [], 0
    while resources.startswith(_SIGNATURE, start) and start + 12 <= len(resources):
        size_offset = start + 6 + (resources[start + 6] | 1) + 1
        size = int.from_bytes(resources[size_offset : size_offset + 4])
        end = size_offset + 4 + size
        if end > len(resources):
            break
        end += size % 2
        if int.from_bytes(resources[start + 4 : start + 6]) not in _THUMBNAIL_IDS:
            parts.append(resources[start:end])
        start = end
    return b"".join([*parts, resources[start:]])
