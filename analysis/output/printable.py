"""Text from models, submissions and problem files, made safe to show."""

import re

# Control characters, which steer terminals; the marks that reverse text's direction; and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Line breaks and tabs stay. The rest is spelt out, as in `\\x1b`."""
    if text.isprintable() or (text.isascii() and text.replace("\n", "").isprintable()):
        return text
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str) -> str:
    return " ".join(printable(text).split())
