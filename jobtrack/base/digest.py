"""A short hash, for IDs and for values that a public ledger may only compare."""

from _blake2 import blake2b  # hashlib loads OpenSSL first, which takes longer than all the recording.


def digest(*parts: object) -> int:
    return int.from_bytes(blake2b(repr(parts).encode(errors="replace"), digest_size=8).digest(), "big")
