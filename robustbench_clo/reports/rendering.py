"""Fills in the HTML templates. Whatever they show is escaped."""

import base64
from typing import Any

import jinja2

from robustbench_clo.core.text import printable


def render(template: str, **values: Any) -> bytes:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    templates.filters["base64"] = lambda content: base64.b64encode(content).decode()
    return templates.get_template(template).render(**values).encode()
