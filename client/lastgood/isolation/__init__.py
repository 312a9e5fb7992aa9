"""Runs a command so that it leaves no trace. Nothing here imports torch.

    caller (process.py) --starts--> supervisor.py --forks--> overlay.py or landlock.py --exec--> the command

The supervisor is a separate process so that it can clean up after a caller that was killed. In the
command's Python processes, `inside.enter()` adds the part of each mode that the kernel cannot give.
"""
