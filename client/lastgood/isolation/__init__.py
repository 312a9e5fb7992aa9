"""Runs a command so that it leaves no trace. Nothing here imports torch.

    caller (process.py) --starts--> supervisor.py --forks--> launch.py --exec--> the command

`launch` has the kernel confine the command. The supervisor is a separate process so that it can clean up after a
caller that was killed. In the command's Python processes, `inside.enter()` lets the script go on within those limits,
and `forks` lets it run again without starting again.
"""
