"""Putting text into a page."""

import html
import re

from fusion.hlo.excerpt import printable


def escaped(text: str) -> str:
    """Safe as content, and inside a quoted attribute."""
    return html.escape(printable(text))


def element(tag: str, text: str, css_class: str = "") -> str:
    attribute = f' class="{css_class}"' if css_class else ""
    return f"<{tag}{attribute}>{escaped(text)}</{tag}>"


def prose(tag: str, text: str, css_class: str = "") -> str:
    """An element for one of our own sentences, where backticks mark code."""
    return re.sub(r"`([^`<>]+)`", r"<code>\1</code>", element(tag, text, css_class))
