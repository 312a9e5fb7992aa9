import shlex
import subprocess
from contextlib import ExitStack

from tests.daemon.certificates import make_access
from tests.support.jobs import LASTGOOD, free_port, launcher, line_of
from tests.support.monitoring import alertmanager, eventually, prometheus, webhook

SCRIPT = """
    import torch
    import torch.distributed as dist
    from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    labels = torch.arange(64) % 3
    labels[41] = 7
    data = TensorDataset(torch.randn(64, 4), labels)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 3))
    for x, y in DataLoader(data, batch_size=4, sampler=DistributedSampler(data, shuffle=False)):
        torch.nn.functional.cross_entropy(model(x), y).backward()  # fails
"""


def test_a_failed_job_pages_once_and_the_command_in_the_page_fetches_a_bundle_that_replays(space):
    script, access = space.write(SCRIPT), make_access(space.root)
    states = [{"LASTGOOD_STATE_DIR": str(space.root / f"node-{node}")} for node in (0, 1)]
    with ExitStack() as stack:
        listen = [("--listen", f"unix:{space.root}/{node}.sock", "--listen", "127.0.0.1:0") for node in (0, 1)]
        daemons = [stack.enter_context(space.daemon(*listen[n], *access.daemon, env=states[n])) for n in (0, 1)]
        hook = stack.enter_context(webhook())
        manager = stack.enter_context(alertmanager(space.root, hook.url, group_wait="5s"))
        targets = [daemon.metrics.split("/")[2] for daemon in daemons]
        server = stack.enter_context(prometheus(space.root, targets, manager.address))

        torchrun = launcher(1, "--nnodes=2", f"--master-port={free_port()}")
        nodes = [
            space.start(
                *(*LASTGOOD, "run", "--daemon", daemons[node].address, "--job", "cells", "--"),
                *(*torchrun, f"--node-rank={node}", script),
                env={**states[node], "GLOO_SOCKET_IFNAME": "lo"},
                stdout=subprocess.DEVNULL,
            )
            for node in (0, 1)
        ]
        errors = [node.communicate()[1] for node in nodes]
        assert [node.returncode for node in nodes] == [1, 1], errors
        eventually(lambda: hook.received and len(server.query("daemon:lastgood_incident:recent")) == 2)

        victim, culprit = (daemon.addresses[1] for daemon in daemons)
        command = hook.received[0]["commonAnnotations"]["command"]
        assert command == f"lastgood pull --job cells --daemon {culprit}"
        laptop = {**access.client, "LASTGOOD_STATE_DIR": str(space.root / "laptop")}
        pulled = space.lastgood(*shlex.split(command)[1:], env=laptop)
        assert pulled.returncode == 0, pulled.stderr
        bundle = pulled.stdout.strip()

        incident = space.ask("show", bundle, env=laptop)
        assert (incident["rank"], incident["family"], incident["verdict"]) == (1, "class_target", "reproduced")
        assert (incident["failure"]["line"], incident["samples"][0]["index"]) == (line_of(script), 41)
        replayed = space.lastgood("replay", bundle, "--yes", env=laptop)
        assert replayed.returncode == 1, replayed.stderr

        (alone,) = space.ask("list", "--daemon", victim, env=laptop)
        assert (alone["role"], alone["family"], alone["rank"]) == ("victim", "peer_lost", None)
        (merged,) = space.ask("list", "--daemon", victim, "--daemon", culprit, env=laptop)
        assert merged["id"] == incident["id"]
        assert {node["daemon"]: node["role"] for node in merged["nodes"]} == {victim: "victim", culprit: "culprit"}

        assert [(body["receiver"], body["groupLabels"]) for body in hook.received] == [
            ("page", {"alertname": "LastgoodJobFailed", "job_name": "cells"})
        ]
