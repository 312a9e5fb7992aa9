"""Runs recorded steps again.

`driver` needs no torch. It starts the rank's own command in isolation, and talks to it through an exchange folder.
In that process `alone` stands in for the peers, `inside` feeds the recorded steps, and `diagnosis` runs trials.
"""
