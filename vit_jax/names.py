"""Comparing and showing names that people typed."""

import os
import re
import shlex
import unicodedata

# Unicode's controls apart from tab and newline, its line separators, and the characters that
# reverse the direction of the text after them.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def fold(name: str) -> str:
    """The same text for names that differ only in case, outer spaces or how accents are encoded."""
    return unicodedata.normalize("NFC", name.strip().casefold())


def printable(name: str) -> str:
    """Returns a file's name with escapes for any of its bytes that are not UTF-8."""
    return name.encode(errors="backslashreplace").decode()


def escape_controls(text: str) -> str:
    """Returns text that a terminal shows and does not obey. Its tabs and newlines are kept."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], printable(text))


def one_line(name: str) -> str:
    """Returns `escape_controls(name)`, with escapes for its tabs and newlines too."""
    return escape_controls(name).replace("\t", r"\t").replace("\n", r"\n")


def quoted(argument: object) -> str:
    """Returns a path or a name as it must be typed in a shell, for commands that we print."""
    if one_line(text := str(argument)) == text:
        return shlex.quote(text)
    # Bash and zsh read escapes between $' and ', so even this name can be shown and pasted.
    plain = set(range(32, 127)) - set(b"\\'")
    return "$'" + "".join(chr(x) if x in plain else f"\\x{x:02x}" for x in os.fsencode(text)) + "'"
