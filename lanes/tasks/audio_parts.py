"""What FFmpeg overlooks in a file's bytes: joins, sizes written before the last sample, and broken Ogg pages."""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Iterator
from itertools import chain, pairwise
from typing import IO, Literal

# How a file begins, in the formats that cannot simply be read on across a join.
SIGNATURES = [
    re.compile(pattern, re.DOTALL)
    for pattern in (
        rb"RIFF....WAVE",
        rb"RF64....WAVE",
        rb"FORM....AIF[FC]",
        rb"OggS\0\x02\0{8}",
        rb"fLaC[\0\x80]\0\0\x22",
        rb"\0\0\0.ftyp",  # MP4
        rb"\x1a\x45\xdf\xa3.{1,8}\x42\x86\x81\x01",  # Matroska and WebM
        rb"riff\x2e\x91\xcf\x11",  # Wave64
        rb"caff\0\x01\0\0",
        rb"\.snd\0\0\0",
    )
]
LONGEST_SIGNATURE, SCAN = 16, 1 << 20  # bytes
TAGS = (b"ID3", b"TAG", b"APETAGEX", b"LYRICSBEGIN")  # what taggers put around the audio of any format
# For files made of chunks: the one with the samples, and the byte order of sizes.
CHUNKED: dict[bytes, tuple[bytes, Literal["little", "big"]]] = {
    b"RIFF": (b"data", "little"),
    b"RF64": (b"data", "little"),
    b"FORM": (b"SSND", "big"),
}
LONG_SIZE = 28  # where RF64 has the size of its samples, in 8 bytes
MOST_CHUNKS = 1000  # before the samples
MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


class Part:
    """A range of a file, as a file. It has no name, so its format is told from its bytes alone."""

    def __init__(self, file: IO[bytes], start: int, end: int) -> None:
        self._file, self._start, self.size, self._at = file, start, end - start, 0
        self._patches: dict[int, bytes] = {}
        if self.peek(0, 4) in CHUNKED:
            self._correct_sizes()

    def peek(self, at: int, count: int) -> bytes:
        if at >= self.size:
            return b""
        self._file.seek(self._start + at)
        data = bytearray(self._file.read(min(count, self.size - at)))
        for place, patch in self._patches.items():
            for index in range(max(place, at), min(place + len(patch), at + len(data))):
                data[index - at] = patch[index - place]
        return bytes(data)

    def read(self, count: int) -> bytes:
        data = self.peek(self._at, count)
        self._at += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, self.size)[whence])  # a damaged header can point before the start
        return self._at

    def tell(self) -> int:
        return self._at

    def _correct_sizes(self) -> None:
        """The samples run to the end, unless a chunk or a tag stands where their size says that they stop."""
        (samples, order), at = CHUNKED[self.peek(0, 4)], 12
        for _ in range(MOST_CHUNKS):
            name, size = self.peek(at, 4), int.from_bytes(self.peek(at + 4, 4), order)
            if name == samples:
                break
            at += 8 + size + size % 2
        else:
            return
        if long := self.peek(0, 4) == b"RF64":
            size = int.from_bytes(self.peek(LONG_SIZE, 8), order)
        for end in {at + 8 + size, at + 8 + size + size % 2}:  # not every writer pads an odd size
            after = self.peek(end, LONGEST_SIGNATURE)
            fits = end + 8 + int.from_bytes(after[4:8], order) <= self.size
            if end == self.size or after.startswith(TAGS) or (fits and re.match(rb"\w[\w ]{3}", after)):
                return
        if long:
            self._patches[LONG_SIZE] = max(0, self.size - at - 8).to_bytes(8, order)
        # RIFF's largest size means "to the end", which holds past 4 GiB too.
        for place in (4, at + 4):
            size = 0xFFFFFFFF if order == "little" else min(max(0, self.size - place - 4), 0xFFFFFFFF)
            self._patches[place] = size.to_bytes(4, order)


def parts_of(file: IO[bytes]) -> Iterator[Part]:
    whole = Part(file, 0, file.seek(0, os.SEEK_END))
    for start, end in pairwise(chain([0], _joins(whole), [whole.size])):
        yield Part(file, start, end)


def _joins(whole: Part) -> Iterator[int]:
    """Where the file's own signature comes again."""
    first = whole.peek(0, LONGEST_SIGNATURE)
    if (signature := next((pattern for pattern in SIGNATURES if pattern.match(first)), None)) is None:
        return
    same_part = 0
    for start in range(0, whole.size, SCAN):
        for match in signature.finditer(whole.peek(start, SCAN + LONGEST_SIGNATURE)):
            if match.start() >= SCAN:
                break
            if (at := start + match.start()) != same_part:
                yield at
            if first.startswith(b"OggS"):  # the streams of one part each open with a page, one after another
                same_part = at + _page_size(whole, at)


def damaged_page(ogg: Part) -> int | None:
    """The place of the first page whose checksum is wrong, which FFmpeg would skip. The last may be cut short."""
    at = 0
    while ogg.peek(at, 4) == b"OggS" and at + (size := _page_size(ogg, at)) <= ogg.size:
        page = ogg.peek(at, size)
        # Ogg's CRC is zlib's with each byte's bits in the other order, and without its two inversions.
        crc = zlib.crc32((page[:22] + bytes(4) + page[26:]).translate(MIRRORED), 0xFFFFFFFF) ^ 0xFFFFFFFF
        if crc.to_bytes(4, "big").translate(MIRRORED) != page[22:26]:
            return at
        at += size
    return at if b"OggS" in ogg.peek(at + 1, SCAN) else None


def _page_size(ogg: Part, at: int) -> int:
    lengths = ogg.peek(at + 27, sum(ogg.peek(at + 26, 1)))
    return 27 + len(lengths) + sum(lengths)
