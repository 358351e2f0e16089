"""Rendering of self-contained HTML pages."""

import base64
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined


def to_data_url(content: bytes, image_format: str) -> str:
    """Return a URL that embeds an encoded image. `image_format` is its MIME subtype, such as "png"."""
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"


def render_template(template_name: str, **context: Any) -> bytes:
    """Render a file of the `templates` directory as UTF-8, with every value in `context` HTML-escaped."""
    environment = Environment(loader=PackageLoader("coal_d2.visualization"), autoescape=True, undefined=StrictUndefined)
    environment.filters["format_number"] = format_number
    page = environment.get_template(template_name).render(**context)
    return page.encode(errors="backslashreplace")  # a file name may not be valid UTF-8


def format_number(value: float | None) -> str:
    """Return a measurement as text for a reader, or a dash for None."""
    if value is None:
        return "–"
    return f"{value:.1f}" if round(abs(value), 1) < 100 else f"{value:.0f}"
