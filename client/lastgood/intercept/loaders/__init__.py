"""One module for each library whose loader needs code of its own: its adapter, if it has one, and its `PATCHES`.

`passes` has the wrappers that they are made of, and `workers` what goes on in a loader's worker processes.
"""
