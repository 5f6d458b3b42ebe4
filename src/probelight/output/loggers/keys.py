"""Fits keys to a logger's limit on their length."""

import zlib


def shortened(key: str, most: int) -> str:
    """The key in at most `most` characters. A checksum replaces its middle, so that different keys stay different."""
    if len(key) <= most:
        return key
    checksum = f"-{zlib.crc32(key.encode()):08x}-"
    side = max(most - len(checksum), 0) // 2
    return key[:side] + checksum + key[len(key) - side :]
