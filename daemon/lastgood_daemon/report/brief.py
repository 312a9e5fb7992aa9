"""An incident in a few plain lines, for a chat channel or a pod's status."""

from lastgood.records.incidents import Incident
from lastgood.system.text import printable
from lastgood_daemon.report import text

_LABELS = (
    *("stopped", "dropped", "guarded", "hang", "unused", "failure", "error"),
    *("first NaN", "first inf", "sample", "made by"),
)
_MAX_ROWS, _MAX_LINE = 6, 400


def compose(incident: Incident, command: str | None) -> str:
    rows = [f"{label}: {value}" for label, value in text.rows(incident) if label in _LABELS][:_MAX_ROWS]
    lines = [f"lastgood: {text.headline(incident)}", f"job {incident.job} on {incident.host}", *rows]
    return "\n".join([*(printable(line)[:_MAX_LINE] for line in lines), *([printable(command)] if command else [])])
