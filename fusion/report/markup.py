"""Putting text into a page."""

import html

from fusion.hlo.excerpt import printable


def escaped(text: str) -> str:
    """Safe as content, and inside a quoted attribute."""
    return html.escape(printable(text))


def element(tag: str, text: str, css_class: str = "") -> str:
    attribute = f' class="{css_class}"' if css_class else ""
    return f"<{tag}{attribute}>{escaped(text)}</{tag}>"
