"""Self-contained pages: no script, and nothing to fetch."""

from functools import cache
from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup
from matplotlib.figure import Figure

from bulwarq.output import text
from bulwarq.report import comparisons, figures, pictures, states, words


def render(template: str, **values: Any) -> str:
    """Fill one of `templates/`. A new kind of page extends `page.html` and imports `parts.html`."""
    return _environment().get_template(template).render(values)


def macros(source: str, **values: Any) -> Any:
    """Return the macros that a template's source defines, with `values` in their reach."""
    return _compiled(source).make_module(values)


@cache
def _compiled(source: str) -> Template:
    return _environment().from_string(source)


@cache
def _environment() -> Environment:
    environment = Environment(
        # A section keeps its templates beside its code, and names them by their path in the package.
        loader=ChoiceLoader([PackageLoader("bulwarq.report"), PackageLoader("bulwarq", "")]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: value if isinstance(value, Markup) else text.visible(value),
    )
    formats = (text.percent, text.span, text.points, text.number, text.counted, text.shortened)
    environment.filters |= {
        function.__name__: function for function in (*formats, words.protection_name, svg)
    }
    modules = comparisons, figures, pictures, states, words
    environment.globals |= {module.__name__.rpartition(".")[2]: module for module in modules}
    return environment


def svg(figure: Figure) -> str:
    """Return a figure as the source of an image, where its ids and styles cannot touch the page's."""
    return pictures.data_uri(figures.rendered(figure), "image/svg+xml")
