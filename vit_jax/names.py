"""Comparing and showing names that people typed."""

import unicodedata


def fold(name: str) -> str:
    """The same text for names that differ only in case, outer spaces or how accents are encoded."""
    return unicodedata.normalize("NFC", name.strip().casefold())


def printable(name: str) -> str:
    """With escapes for any bytes of a file's name that are not UTF-8."""
    return name.encode(errors="backslashreplace").decode()
