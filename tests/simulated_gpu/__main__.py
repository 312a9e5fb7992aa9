import argparse
import os
import signal
import subprocess
import sys
import tempfile

from tests.simulated_gpu import machine

parser = argparse.ArgumentParser(description="Runs a command, and all that it starts, on simulated GPUs.")
parser.add_argument("--gpus", type=int, default=2)
parser.add_argument("command", nargs=argparse.REMAINDER)
options = parser.parse_args()
with tempfile.TemporaryDirectory(prefix="simulated-gpu-") as folder:
    process = subprocess.Popen(options.command, env=os.environ | machine(folder, options.gpus)[1])
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends it to the command too
    signal.signal(signal.SIGTERM, lambda number, _: process.send_signal(number))
    code = process.wait()
sys.exit(code if code >= 0 else 128 - code)
