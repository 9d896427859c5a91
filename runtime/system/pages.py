"""HTML pages from the package's templates, in which users' text stays text."""

from importlib import resources
from typing import Any

import jinja2

from .terminal import printable


def render_page(package: str, template: str, **values: Any) -> str:
    """Every value is escaped, and control characters are spelled out."""
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    source = (resources.files(package) / template).read_text("utf-8")
    return printable(environment.from_string(source).render(values))
