"""What Slurm's variables say about the tasks that `srun` has started on this node."""

import re
from collections.abc import Mapping

_COUNT = re.compile(r"(\d+)(?:\(x(\d+)\))?")  # in a list such as "8(x3),4"


def tasks_here(variables: Mapping[str, str]) -> int | None:
    """The number of Slurm tasks on this node. None outside `srun`."""
    node = variables.get("SLURM_NODEID", "")
    nodes_left = int(node) if node.isdigit() else 0
    for tasks, nodes in _COUNT.findall(variables.get("SLURM_STEP_TASKS_PER_NODE", "")):
        if (nodes_left := nodes_left - int(nodes or 1)) < 0:
            return int(tasks)
    return None


def shared_step(variables: Mapping[str, str]) -> str | None:
    """A name for this node's part of the step, if that has several tasks. It is safe in a file's name."""
    if (tasks_here(variables) or 0) < 2:
        return None
    parts = (variables.get(f"SLURM_{name}", "") for name in ("JOB_ID", "STEP_ID", "NODEID"))
    return "slurm-" + ".".join(re.sub(r"\W", "", part, flags=re.ASCII)[:12] for part in parts)
