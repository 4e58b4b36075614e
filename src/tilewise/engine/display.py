"""Short text and notebook representations."""

from collections.abc import Mapping
from html import escape


def text_table(title: str, rows: Mapping[str, object]) -> str:
    width = max(map(len, rows), default=0)
    return "\n".join([title, *(f"  {name:<{width}}  {value}" for name, value in rows.items())])


class Summarised:
    """Shows the title and rows of `_summary` as text, and as a table in notebooks."""

    def _summary(self) -> tuple[str, Mapping[str, object]]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return text_table(*self._summary())

    def _repr_html_(self) -> str:
        title, rows = self._summary()
        cell = '<{0} style="text-align:left">{1}</{0}>'.format
        cells = [cell("th", escape(name)) + cell("td", escape(str(value))) for name, value in rows.items()]
        body = "".join(f"<tr>{row}</tr>" for row in cells)
        return f"<div><b>{escape(title)}</b><table>{body}</table></div>"
