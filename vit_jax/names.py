"""Comparing names that people typed."""

import unicodedata


def fold(name: str) -> str:
    """The same text for names that differ only in case, outer spaces or how accents are encoded."""
    return unicodedata.normalize("NFC", name.strip().casefold())
