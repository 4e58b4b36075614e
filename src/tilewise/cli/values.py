"""Flags' text as the values that the library takes."""

import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any


def number(text: str) -> int | float:
    """Such as 3, -0.5, 1/16 or nan. Whole numbers stay exact."""
    try:
        return int(text)
    except ValueError:
        return float(Fraction(text) if "/" in text else text)


def word_or_number(text: str) -> Any:
    try:
        return number(text)
    except ValueError:
        return None if text.lower() == "none" else text


def per_dimension(flag: str, text: str | None, read: Callable[[str], Any] = int) -> Any:
    """`256`, `256,256`, `256x256` or `y=256,x=256`. Brackets and spaces around the values do not matter."""
    if text is None:
        return None
    bare = text.strip().strip("()[]").strip(" ,")
    try:
        if "=" not in bare:
            values = tuple(read(part) for part in re.split(r"\s*,\s*|(?<=\d)\s*[xX×]\s*|\s+", bare))
            return values if len(values) > 1 else values[0]
        pairs = [[side.strip() for side in part.split("=")] for part in bare.split(",")]
        named = {int(key) if re.fullmatch(r"-?\d+", key) else key: read(value) for key, value in pairs}
    except (ValueError, ZeroDivisionError):
        raise ValueError(
            f"{flag} {text!r} cannot be read. Write it as 256, 256,256, 256x256 or y=256,x=256."
        ) from None
    if len(named) < len(pairs):
        raise ValueError(f"{flag} {text!r} names a dimension twice.")
    return named


def storage_options(texts: list[str] | None) -> dict[str, Any] | None:
    """No message shows a value, which may be a secret."""
    options: dict[str, Any] = {}
    for key, equals, value in (text.partition("=") for text in texts or ()):
        if not equals:
            raise ValueError("--storage-option takes KEY=VALUE, as in endpoint=https://example.org.")
        options[key] = value
    for key in options.keys() & {"anonymous", "anon"}:
        options[key] = options[key].lower() not in ("false", "no", "0")
    if (pays := options.get("requester_pays", "").lower()) in ("true", "yes", "1", "false", "no", "0"):
        options["requester_pays"] = pays in ("true", "yes", "1")
    if "timeout" in options:
        options["timeout"] = float(options["timeout"])
    return options or None


def colormap(texts: list[str] | None) -> dict[int, tuple[int, ...]] | None:
    """Entries such as `1=#ff8000`, `1=orange` or `1=255,128,0`."""
    from PIL import ImageColor

    colours = {}
    for text in texts or ():
        value, _, colour = (part.strip() for part in text.partition("="))
        try:
            colours[int(value)] = (
                per_dimension("", colour) if colour[:1].isdigit() else ImageColor.getrgb(colour)
            )
        except ValueError:
            raise ValueError(
                f"--colormap {text!r} cannot be read. Write it as 1=#ff8000 or 1=255,128,0."
            ) from None
    return colours or None


def pairs(flag: str, texts: list[str] | None, listed: bool) -> dict[str, Any] | None:
    """Entries such as `units=K`, or if `listed` such as `lead=6,12,18`, which are numbers if all can be."""
    found: dict[str, Any] = {}
    for key, equals, value in (text.partition("=") for text in texts or ()):
        if not equals or not key.strip():
            raise ValueError(f"{flag} takes KEY=VALUE, not {key + equals + value!r}.")
        words = [word.strip() for word in value.split(",")]
        numbers = all(re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?(e-?\d+)?", word) for word in words)
        values = list(map(number, words)) if numbers else words
        found[key.strip()] = values if listed else values[0] if numbers and len(words) == 1 else value
    return found or None


def words(text: str | None) -> list[str]:
    """Those between its commas."""
    return [word.strip() for word in text.split(",")] if text else []
