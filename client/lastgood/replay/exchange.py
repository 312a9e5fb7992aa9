"""The files through which the driver and the replayed process talk."""

PLAN = "plan.json"
RESULT = "result.json"
PROGRESS = "progress.json"
ATTACHMENTS = "attachments"
LOG = "output.log"

# What a process is to do
CONFIRM, TRIALS, SCAN = "confirm", "trials", "scan"

# How it gets to the recorded steps
BY_PASSES = "passes"  # each earlier pass yields one good batch
DIRECT = "direct"  # the recorded steps come in their loader's first pass
FULL = "full"  # the same, and other loaders run to their full length
RERUN = "rerun"  # nothing is fed: the script runs from its start
