"""An incident in a few plain lines, for a chat channel or a pod's status."""

from lastgood.records.incidents import Incident
from lastgood.records.kinds import Origin
from lastgood.system.text import printable, some
from lastgood_daemon.report import text, words

_LABELS = (
    *("stopped", "dropped", "guarded", "hang", "unused", "failure", "error"),
    *("first NaN", "first inf", "sample", "suspect", "made by", "restarts"),
    *("growth", "leak", "workers", "others", "size"),
    *("loss", "rate", "order", "last good"),
)
_MAX_ROWS, _MAX_LINE = 6, 400


def compose(incident: Incident, command: str | None) -> str:
    rows = [f"{label}: {value}" for label, value in text.rows(incident) if label in _LABELS][:_MAX_ROWS]
    lines = [f"lastgood: {text.headline(incident)}", f"job {incident.job} on {incident.host}", *rows]
    return "\n".join([*(printable(line)[:_MAX_LINE] for line in lines), *([printable(command)] if command else [])])


def finding(incident: Incident) -> str | None:
    """The diagnosis in a few words, for an alert. It holds nothing of the data, since every label is widely seen."""
    if incident.leak:
        return printable(f"a leak{words.at(incident.leak.place)}")[:200]
    if incident.origin == Origin.UNKNOWN:
        return None
    site = incident.failure or incident.first_non_finite
    samples = [str(sample.index) for sample in incident.samples if sample.index is not None]
    parts = (
        f"origin {incident.origin}",
        site and site.short and f"{site.op or 'it shows'} at {site.short}",
        samples and f"sample {some(samples, 3)}",
    )
    return printable(", ".join(part for part in parts if part))[:200]
