"""Masks what differs from one run or machine to the next."""

import base64
import re
import struct
import zlib
from html.parser import HTMLParser

from tests.goldens.observe import digest

_TEXT = {
    r"\d{8}-\d{6}-[0-9a-f]{6}": "ID",
    r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d UTC": "TIME",
    r"\bin (\d+(\.\d+)? (s|min)\b ?)+": "in SECONDS",
    r"\d+ s to reproduce": "SECONDS to reproduce",
    r"(127\.0\.0\.1|node-1):\d+": r"\1:PORT",
    r'(?m)^ +File "(?!/project/).*\n(    .*\n)*': "",  # frames outside the script
    r"(?m)^ +[~^]+\n": "",  # which Python versions draw differently
}
# Only the type of these values is compared.
_VARYING = re.compile(
    r".*\.(time|stored|pid|(\w+_)?seconds|replay\.(isolation|trials)|versions\.\w+|environment\.PYTHONPATH)"
)
_VARYING_METRIC = re.compile(r"_seconds(_total)?$|_store_bytes$")
_MACHINE_METRIC = re.compile(r"lastgood_(gpu|nvml)_")
_VOID = {"br", "hr", "img", "link", "meta"}


def steady_text(text):
    for pattern, mask in _TEXT.items():
        text = re.sub(pattern, mask, text)
    return text


def steady(value, path=""):
    """JSON with its varying values masked."""
    if isinstance(value, dict):
        return {key: steady(inner, f"{path}.{key}") for key, inner in value.items()}
    if isinstance(value, list):
        return [steady(inner, f"{path}[{at}]") for at, inner in enumerate(value)]
    if path.endswith((".environment.MASTER_PORT", ".recording.command[0]", ".versions.cuda")):
        return "any"
    if _VARYING.fullmatch(path) and value is not None:
        return "any text" if isinstance(value, str) else "any number"
    return steady_text(value) if isinstance(value, str) else value


def metrics(lines):
    """Each family's help, type and series, by name. The series of this machine's GPUs are left out."""
    families = {}
    for line in lines:
        if line.startswith("#"):
            _, key, name, text = line.split(" ", 3)
            family = families.setdefault(name, {"series": {}})
            family[key.lower()] = text
        elif not _MACHINE_METRIC.match(line):
            name, labels, value = re.fullmatch(r"(\w+)(?:\{(.*)\})? (\S+)", line).groups("")
            labels = re.sub(r'(\w*version)="[^"]*"', r'\1="any"', steady_text(labels))
            series = f"{name}{{{','.join(sorted(labels.split(',')))}}}"
            is_varying, number = _VARYING_METRIC.search(name), float(value)
            family["series"][series] = "any number" if is_varying else value if value == "NaN" else number
    return families


def _pixels(address):
    """A PNG by its contents, since builds of zlib compress differently."""
    data, chunks = base64.b64decode(address.partition(",")[2])[8:], {}
    while data:
        size, kind = struct.unpack_from(">I4s", data)
        chunks[kind] = chunks.get(kind, b"") + data[8 : 8 + size]
        data = data[size + 12 :]
    chunks[b"IDAT"] = zlib.decompress(chunks[b"IDAT"])
    width, height = struct.unpack_from(">II", chunks[b"IHDR"])
    return f"PNG {width}x{height} sha256_{digest(b''.join(chunks.values()))[:16]}"


class _Page(HTMLParser):
    def __init__(self):
        super().__init__()
        self.open = [{"tag": "", "children": []}]

    def handle_decl(self, decl):
        self.open[-1]["children"].append(decl.lower())

    def handle_startendtag(self, tag, attrs):
        attributes = {name: _pixels(v) if v and v.startswith("data:image/png") else v for name, v in attrs}
        self.open[-1]["children"].append({"tag": tag, "attributes": attributes, "children": []})

    def handle_starttag(self, tag, attrs):
        self.handle_startendtag(tag, attrs)
        if tag not in _VOID:
            self.open.append(self.open[-1]["children"][-1])

    def handle_endtag(self, tag):
        assert self.open.pop()["tag"] == tag, f"stray </{tag}> at {self.getpos()}"

    def handle_data(self, data):
        children = self.open[-1]["children"]
        if any(node["tag"] == "pre" for node in self.open) and data.strip():
            children += steady_text(data).split("\n")
        elif data.strip():
            children.append(steady_text(" ".join(data.split())))


def _flat(node, path):
    yield path, [f"{name}={value}" for name, value in sorted(node["attributes"].items())]
    yield f"{path}/children", [child if isinstance(child, str) else f"<{child['tag']}>" for child in node["children"]]
    counts = {}
    for child in node["children"]:
        if isinstance(child, dict):
            counts[child["tag"]] = counts.get(child["tag"], 0) + 1
            yield from _flat(child, f"{path}/{child['tag']}[{counts[child['tag']]}]")


def without_plots_and_output(html):
    return re.sub(r"<figure.*?</figure>|(?<=The end of the output</h2>)\s*<pre>.*?</pre>", "", html, flags=re.DOTALL)


def page(html):
    """Each element's attributes and children, by its path. They are lists, so nothing may be added to a page."""
    # The machine's GPUs, if it has any.
    html = re.sub(r"<section>\s*<h2>\s*GPUs\s*</h2>.*?</section>", "", html, flags=re.DOTALL)
    html = re.sub(r"<style>.*?</style>", "", html, flags=re.DOTALL)
    parser = _Page()
    parser.feed(html)
    parser.close()
    (root,) = parser.open
    return dict(_flat({**root, "attributes": {}}, ""))
