"""Fills the templates, one section at a time."""

import functools
import logging
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from lastgood.bundle.manifest import Bundle
from lastgood.records.kinds import Origin
from lastgood.system.text import printable
from lastgood_daemon.report import text
from lastgood_daemon.report.page import history, listings, samples

if TYPE_CHECKING:
    import jinja2

# The macro of each name in sections.html draws what the function returns, unless that is None or an empty collection.
_SECTIONS: dict[str, Callable[[Bundle], object]] = {
    "verdict": lambda bundle: text.rows(bundle.incident),
    "samples": samples.samples,
    "source": listings.source,
    "stacks": listings.stacks,
    "statistics": history.statistics,
    "telemetry": history.telemetry,
    "commands": lambda bundle: list(listings.commands(bundle)),
    "output": listings.output,
}

log = logging.getLogger(__name__)


@functools.cache
def _templates() -> "jinja2.Environment":
    import jinja2

    return jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        finalize=lambda value: value if hasattr(value, "__html__") else printable(str(value)),  # all but macros' output
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )


def _drawn(name: str, bundle: Bundle) -> str:
    macros = vars(_templates().get_template("sections.html").module)
    try:
        return macros[name](view) if (view := _SECTIONS[name](bundle)) else ""
    except Exception as error:  # one odd file must not cost the whole page
        log.warning("cannot draw the %s of incident %s: %r", name, bundle.id, error)
        return macros["note"](f"The {name} could not be drawn: {type(error).__name__}: {error}"[:300])


def render_page(bundle: Bundle) -> str:
    incident, page = bundle.incident, _templates().get_template("page.html")
    when = incident.time and time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(incident.time))
    about = (f"lastgood incident {incident.id}", when, incident.job and f"job {incident.job}", incident.host)
    leading = ("verdict", "statistics") if incident.origin is Origin.MODEL or incident.spike else ()  # they show it
    sections = [_drawn(name, bundle) for name in dict.fromkeys((*leading, *_SECTIONS))]
    return page.render(headline=text.headline(incident), about=about, sections=sections)
