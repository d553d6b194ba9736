"""Conversion of entry parts to text, images and documents, within a provider's limits."""

import re
from base64 import b64encode
from contextlib import suppress
from dataclasses import dataclass, field
from math import ceil, inf
from typing import NamedTuple

from leviath_persistence.errors import BlobNotFound, InvalidArgument, RunNotFound
from leviath_persistence.models.generated import BlobRef, Delivery, Part, RegionEntrySnapshot
from leviath_persistence.store_base.attachments import ImageHeader, parse_image_header
from leviath_persistence.store_base.store import Store

PDF = "application/pdf"

_SENT_AS_FILES = "image/png", "image/jpeg", "image/gif", "image/webp", PDF
_PDF_PAGE = re.compile(rb"/Type\s*/Page\b")
_MAX_PDF_PAGES = 100


@dataclass(slots=True)
class File:
    """An image or PDF. Its stand-in is sent unless `Media.read_files` sets `base64`."""

    blob: BlobRef
    name: str
    stand_in: str
    mime_type: str = ""
    base64: str = ""

    @property
    def data_url(self) -> str:
        return f"data:{self.mime_type};base64,{self.base64}"


Content = list[str | File]
"""Text and files. No string in it is blank."""


def to_text(content: Content) -> str:
    """Return `content` as text, with each file replaced by its stand-in."""
    return "\n".join(chunk if isinstance(chunk, str) else chunk.stand_in for chunk in content)


def replace_unread_files(content: Content) -> Content:
    """Return `content` with each unread file replaced by its stand-in."""
    return [
        chunk if isinstance(chunk, str) or chunk.base64 else chunk.stand_in for chunk in content
    ]


class MediaLimits(NamedTuple):
    """A provider's media limits. Sizes are in bytes before base64, and sides in pixels."""

    max_image_bytes: int
    max_total_bytes: int
    files: int
    max_side: float = inf
    max_side_above_20_files: float = inf
    max_patches: float = inf
    """The maximum number of 32x32-pixel patches in one image."""
    errors_are_text: bool = False


OPENAI_LIMITS = MediaLimits(
    max_image_bytes=15_000_000, max_total_bytes=30_000_000, files=500, max_patches=30_000
)


class _MediaTotals(NamedTuple):
    """The totals of the files in a request."""

    files: int = 0
    size: int = 0
    pages: int = 0
    longest_side: int = 0

    def add_file(self, size: int, pages: int = 0, side: int = 0) -> "_MediaTotals":
        longest_side = max(self.longest_side, side)
        return _MediaTotals(self.files + 1, self.size + size, self.pages + pages, longest_side)

    def is_within(self, limits: MediaLimits) -> bool:
        allowed_side = limits.max_side if self.files <= 20 else limits.max_side_above_20_files
        return (
            self.files <= limits.files
            and self.size <= limits.max_total_bytes
            and self.pages <= _MAX_PDF_PAGES
            and self.longest_side <= allowed_side
        )


class _DeliveryForms(NamedTuple):
    """The allowed delivery forms of a blob. If none applies, its stand-in is sent."""

    file: bool
    text: bool
    other_bytes_as_text: bool


FORMS_ALLOWED = {
    Delivery.NATIVE: _DeliveryForms(file=True, text=True, other_bytes_as_text=False),
    Delivery.TEXT: _DeliveryForms(file=False, text=True, other_bytes_as_text=True),
    Delivery.STAND_IN: _DeliveryForms(file=False, text=False, other_bytes_as_text=False),
}


@dataclass
class Media:
    """Reads the blobs of one request. A missing or over-limit blob is replaced by its stand-in."""

    store: Store | None
    run_id: str
    limits: MediaLimits
    _files: list[File] = field(default_factory=list)

    def get_content(self, entry: RegionEntrySnapshot, is_error: bool = False) -> Content:
        if isinstance(entry.content, str):
            return [entry.content] if entry.content.strip() else []
        chunks = [self._convert_part(part) for part in entry.content]
        if not (is_error and self.limits.errors_are_text):
            self._files += [chunk for chunk in chunks if isinstance(chunk, File)]
        return [chunk for chunk in chunks if isinstance(chunk, File) or chunk.strip()]

    def _convert_part(self, part: Part) -> str | File:
        if isinstance(part.body, str):
            return part.body
        blob = part.body
        mime_type = blob.mime_type.strip().lower()
        stand_in = blob.stand_in or f"[{mime_type}] {part.name or ''}".strip()
        forms = FORMS_ALLOWED[part.deliver or Delivery.NATIVE]
        if mime_type in _SENT_AS_FILES:
            return File(blob, part.name or "document.pdf", stand_in) if forms.file else stand_in
        is_text = mime_type.startswith("text/") or mime_type == "application/json"
        is_sent_as_text = forms.text if is_text else forms.other_bytes_as_text
        data = self._read_blob(blob) if is_sent_as_text else None
        if data:
            with suppress(UnicodeDecodeError):
                return f"{stand_in}\n{data.decode('utf-8-sig')}"
        return stand_in

    def read_files(self) -> None:
        """Read the files newest first, so that the oldest are dropped when a limit is reached."""
        totals = _MediaTotals()
        for file in reversed(self._files):
            if not totals.add_file(file.blob.size).is_within(self.limits):
                continue
            data = self._read_blob(file.blob)
            if not data:
                continue
            # Detect the type from the content, because providers reject a mismatched MIME type.
            image = parse_image_header(data)
            if image and self._is_image_accepted(len(data), image):
                mime_type = image.mime_type
                new_totals = totals.add_file(len(data), side=max(image.width, image.height))
            elif data.startswith(b"%PDF-") and b"/Encrypt" not in data:
                mime_type = PDF
                new_totals = totals.add_file(len(data), pages=len(_PDF_PAGE.findall(data)))
            else:
                continue
            if new_totals.is_within(self.limits):
                file.mime_type = mime_type
                file.base64 = b64encode(data).decode()
                totals = new_totals

    def _is_image_accepted(self, size: int, image: ImageHeader) -> bool:
        patches = ceil(image.width / 32) * ceil(image.height / 32)
        return size <= self.limits.max_image_bytes and 0 < patches <= self.limits.max_patches

    def _read_blob(self, blob: BlobRef) -> bytes | None:
        with suppress(BlobNotFound, RunNotFound, InvalidArgument):
            return self.store.read_blob(self.run_id, blob.sha256) if self.store else None
        return None
