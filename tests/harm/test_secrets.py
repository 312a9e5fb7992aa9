"""What leaves the node holds no secret, and hiding one breaks no replay."""

import json
import os
import time

from lastgood import state
from lastgood.bundle import private_start
from tests.support.scripts import names, run, summary

SETTINGS = """
import os
os.environ.setdefault("TRACKER_CREDS", "DUMMY01")
login = dict(user=("me", "DUMMY02"), anything="DUMMY03")
"""
LEAKY = """
    import sys, numpy, local_settings
    print(sys.argv, os.environ["CHAT_HOOK"], file=sys.stderr)
    urls = numpy.array([f"https://DUMMY04@store.invalid/{number}.png?name={number}&k=DUMMY05" for number in range(128)])
    class Remote(Files):
        def __init__(self):
            self.files = urls.tolist()
        def __getitem__(self, index):
            return features[index], labels[index], urls[index]
    labels[50] = 9
    for x, y, sources in DataLoader(Remote(), 8):
        numbers = [int(source.split("name=")[1].partition("&")[0]) for source in sources]
        update(F.cross_entropy(model(x), y))
"""


def holds_dummy(path):
    return any("DUMMY".encode(encoding) in path.read_bytes() for encoding in ("utf-8", "utf-32-le"))


def test_no_secret_leaves_the_node(space, server):
    space.write(SETTINGS, "local_settings.py")
    secrets = ["--comet-key", "DUMMY06", "--db-pass", "DUMMY07", "--webhook", "http://chat.invalid/a/DUMMY08"]
    flags = ["--archive", space.root / "archive", "--notify", f"{server.url}/DUMMY09"]
    run(space, LEAKY, *secrets, flags=flags, env={"CHAT_HOOK": "https://chat.invalid/b/DUMMY10"})
    incident = space.incident()
    assert summary(incident) == ("reproduced", "data", [50])
    assert "store.invalid/50.png?name=[hidden]&k=[hidden]" in names(incident)[0]

    bundle = space.pull(incident["id"])
    files = [path for top in (bundle, space.root / "archive", space.state) for path in top.rglob("*") if path.is_file()]
    assert {"report.html", "output.log", "batch-0.pickle"} <= {path.name for path in files}
    assert {path.parent for path in filter(holds_dummy, files)} == {state.sources(space.state)}
    ((_, _, message),) = server.requests
    assert incident["id"].encode() in message and b"DUMMY" not in message
    sources = json.loads((bundle / "start.json").read_text())["sources"]
    assert [set(source) for source in sources.values()] == [{"sha256"}] * 2


def test_settings_that_are_named_like_keys_break_no_replay(space):
    source = """
        import sys
        table = [{"pixels": features[i], "Targets": labels[i] + 9 * (i == 50), "task": "TaskNo1"} for i in range(128)]
        scale = {"eval_loss": 1.0}[sys.argv[4]]
        for batch in DataLoader(table, 8):
            head = {os.environ["TASK_KEY"]: model}[batch["task"][0]]
            update(F.cross_entropy(head(batch[sys.argv[2]]), batch[os.environ["LABEL_KEY"]]))
    """
    variables = {"LABEL_KEY": "Targets", "TASK_KEY": "TaskNo1"}
    _, report = run(space, source, "--input-key", "pixels", "--metric-key", "eval_loss", env=variables)
    incident = space.incident()
    assert summary(incident) == ("reproduced", "data", [50]) and 'row 2 of batch["Targets"]' in report
    command = json.loads((space.pull(incident["id"]) / "manifest.json").read_text())["recording"]["command"]
    assert command[2:] == ["--input-key", "pixels", "--metric-key", "[hidden]"]
    assert space.ask("replay", "last", env=variables)["verdict"] == "reproduced"


def test_kept_sources_expire_with_their_incidents(tmp_path):
    state.sources(tmp_path).mkdir()
    for name, days in (("old", 31), ("new", 29)):
        (path := state.sources(tmp_path) / name).touch()
        os.utime(path, (0, time.time() - days * 86400))
    private_start.prune(tmp_path, 30)
    assert os.listdir(state.sources(tmp_path)) == ["new"]
