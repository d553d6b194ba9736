"""Construction of the entry part that references an attachment."""

import struct
from contextlib import suppress
from math import ceil
from typing import NamedTuple

from leviath_persistence.models.generated import BlobRef, Part

_PIXELS_PER_TOKEN = 750
_JPEG_FRAME_MARKERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}


class ImageHeader(NamedTuple):
    mime_type: str
    width: int
    height: int


def parse_image_header(data: bytes) -> ImageHeader | None:
    """Return the image's type and size, or None unless it is a PNG, GIF, WebP or JPEG."""
    with suppress(struct.error):
        if data.startswith(b"\x89PNG\r\n\x1a\n") and data[12:16] == b"IHDR":
            return ImageHeader("image/png", *struct.unpack_from(">II", data, 16))
        if data.startswith((b"GIF87a", b"GIF89a")):
            return ImageHeader("image/gif", *struct.unpack_from("<HH", data, 6))
        if data.startswith(b"RIFF") and data[8:15] == b"WEBPVP8":
            return ImageHeader("image/webp", *_parse_webp_size(data))
        if data.startswith(b"\xff\xd8"):
            return _parse_jpeg_header(data)
    return None


def _parse_jpeg_header(data: bytes) -> ImageHeader | None:
    """Skip segments up to the start-of-frame marker."""
    offset = 2
    while data[offset : offset + 1] == b"\xff":
        marker, length = struct.unpack_from(">BH", data, offset + 1)
        if marker in _JPEG_FRAME_MARKERS:
            height, width = struct.unpack_from(">HH", data, offset + 5)
            return ImageHeader("image/jpeg", width, height)
        is_padding = marker == 0xFF
        offset += 1 if is_padding else 2 + length
    return None


def _parse_webp_size(data: bytes) -> tuple[int, int]:
    if data[15:16] == b"X":
        return int.from_bytes(data[24:27], "little") + 1, int.from_bytes(data[27:30], "little") + 1
    if data[15:16] == b"L":
        (bits,) = struct.unpack_from("<I", data, 21)
        return (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
    width, height = struct.unpack_from("<HH", data, 26)
    return width & 0x3FFF, height & 0x3FFF


def _format_size(size: int) -> str:
    if size < 1024:
        return f"{size} B"
    return f"{size / 1024:.0f} KB" if size < 2**20 else f"{size / 2**20:.1f} MB"


def build_blob_part(data: bytes, sha256: str, mime_type: str, name: str | None) -> Part:
    """Return the part, with a stand-in such as `[image/png 32x24, 163 B] photo.png`."""
    mime_type = mime_type.partition(";")[0].strip().lower()  # Strip media type parameters.
    image = parse_image_header(data) if mime_type.startswith("image/") else None
    width = image.width if image else None
    height = image.height if image else None
    dimensions = ""
    tokens = ceil(len(data) / 4) if mime_type.startswith("text/") else 0
    if width and height:
        dimensions = f" {width}x{height}"
        tokens = ceil(width * height / _PIXELS_PER_TOKEN)
    stand_in = f"[{mime_type}{dimensions}, {_format_size(len(data))}] {name or ''}".rstrip()
    blob = BlobRef(
        sha256=sha256,
        mime_type=mime_type,
        size=len(data),
        width=width,
        height=height,
        tokens=tokens,
        stand_in=stand_in,
    )
    return Part(mime_type=mime_type, body=blob, name=name)
