"""The hook: what runs inside a rank.

`taps` patches torch and reports fetches, forward passes, backward passes and exits. `tracker` turns those
into steps, for the recorder here and for a replay alike. `recorder` writes the steps to the spool.
Every call from a tap passes through `boundary`, which is the one place where errors are swallowed.
"""
