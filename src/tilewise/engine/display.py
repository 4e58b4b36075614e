"""Short text and notebook representations."""

from collections.abc import Mapping
from html import escape


def text_table(title: str, rows: Mapping[str, object]) -> str:
    width = max(map(len, rows), default=0)
    return "\n".join([title, *(f"  {name:<{width}}  {value}" for name, value in rows.items())])


def html_table(title: str, rows: Mapping[str, object]) -> str:
    cell = '<{0} style="text-align:left">{1}</{0}>'.format
    body = "".join(f"<tr>{cell('th', escape(n))}{cell('td', escape(str(v)))}</tr>" for n, v in rows.items())
    return f"<div><b>{escape(title)}</b><table>{body}</table></div>"
