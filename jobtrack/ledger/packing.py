"""Keeps the text of a long journal compressed, in blocks of whole lines. A journal below a block's size stays as it is.

The blocks of a journal stay the same when it grows, so each has to be kept and parsed only once.
"""

from collections.abc import Iterable
from typing import NamedTuple

_BLOCK_SIZE = 1 << 20


class Block(NamedTuple):
    size: int
    compressed: bytes

    def text(self) -> bytes:
        import zlib

        return zlib.decompress(self.compressed, bufsize=self.size)


def pack(pieces: Iterable[bytes]) -> tuple[list[Block], bytes]:
    """The full blocks, and the text after them."""
    blocks, rest = [], bytearray()
    for piece in pieces:
        if len(rest) >= _BLOCK_SIZE and rest.endswith(b"\n"):
            import zlib  # Nearly no journal is that long.

            blocks.append(Block(len(rest), zlib.compress(rest, level=1)))
            rest.clear()
        rest += piece
    return blocks, bytes(rest)
