"""Compares names that people typed, and makes names, paths and addresses safe to show."""

import os
import re
import shlex
import unicodedata

# Unicode's controls apart from tab and newline, its line separators, and the characters that
# reverse the direction of the text after them.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
# The user and password of an address. A password may hold a slash that should have been encoded.
_CREDENTIALS = re.compile(r"(?<!\bhf)://(?:[^\s/]*|[^\s/:]*:[^\s@]*)@")
# An address's query. The errors of `requests` give it after "url: ", with no scheme or host.
_QUERY = re.compile(r"((?:://|url: /)[^\s?]*\?)[^\s#]+")


def fold(name: str) -> str:
    """Returns a key for comparing names, which ignores case, outer spaces and Unicode forms."""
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


def as_markdown(name: str) -> str:
    """Returns one line that Markdown shows as it is, with no link, markup or HTML in it."""
    # An underscore between two letters or digits is never emphasis.
    marks = r"[\\`*\[\]<>|&~#!$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\."
    return re.sub(marks, lambda found: f"\\{found[0]}", one_line(name))


def without_secrets(text: str) -> str:
    """Returns text with stars for the user, the password and the query of each address in it."""
    return _QUERY.sub(r"\1***", _CREDENTIALS.sub("://***@", text))


def safe_message(text: str) -> str:
    """Returns a message as it may be shown or logged: with no secret and no control character."""
    return escape_controls(without_secrets(text))


def quoted(argument: object) -> str:
    """Returns a path or a name as it must be typed in a shell, for commands that we print."""
    text = str(argument)
    if one_line(text) == text:
        return shlex.quote(text)
    # Bash and zsh read escapes between $' and ', so even this name can be shown and pasted.
    plain = set(range(32, 127)) - set(b"\\'")
    return "$'" + "".join(chr(x) if x in plain else f"\\x{x:02x}" for x in os.fsencode(text)) + "'"
