"""What differs from the release on purpose. Both sides of a comparison go through these."""

import re

_ROWS = (
    "divides 0 by 0",
    "no step of the dataset was seen",
    "at position 2 of the row",
    "see its RESUME.md",
    "the replay had the network",
    "steps 1-5: loss",
)
_EPOCH = re.compile(r"epoch 0, ")
_SECTION = re.compile(r"<section>.*?</section>", re.DOTALL)


def without_changed_rows(value):
    """For lines of a report, a page, and JSON that holds them."""
    if isinstance(value, dict):
        return {key: without_changed_rows(item) for key, item in value.items()}
    if isinstance(value, list):
        kept = (item for item in value if not (isinstance(item, str) and any(row in item for row in _ROWS)))
        return list(map(without_changed_rows, kept))
    if isinstance(value, str):
        value = re.sub(r" \[mark \w{12}\]", "", value)  # on a line of a quarantine file
        return re.sub(rf"<dt>[\w ]+</dt>\s*<dd[^>]*>[^<]*(?:{'|'.join(_ROWS)})[^<]*</dd>", "", value)
    return value


def without_epoch(value):
    """The release gave a loop without a loader the epoch 0."""
    if isinstance(value, dict):
        return {key: None if key == "epoch" else without_epoch(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(without_epoch, value))
    return _EPOCH.sub("", value) if isinstance(value, str) else value


def without_moment_of_stop(incident):
    """The release stopped at the loader, on a limit that it had only guessed. Now the op must object first."""
    error = {key: incident["error"][key] for key in ("type", "family", "by_policy")}
    return {**incident, "error": error, "weights": None}


def without_restyling(html):
    """The page's style, the notes under its plots and commands, each plot's middle tick, and its sections' order."""
    html = re.sub(r"<style>.*?</style>|, on the recorded weights", "", html, flags=re.DOTALL)
    html = re.sub(r'<p class="?note"?>(?:A cross is|The upright line|If you have pulled)[^<]*</p>', "", html)
    html = re.sub(r'(<svg[^>]*role="?img[^>]*>)\s*<path class="?grid[^>]*>\s*<text[^>]*>[^<]*</text>', r"\1", html)
    sections = iter(sorted(re.findall(_SECTION, html)))
    return re.sub(_SECTION, lambda _: next(sections), html)
