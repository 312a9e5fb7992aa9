"""Runs recorded steps again.

`driver` and `scan.driver` need no torch. Through `launch` they start the rank's own command in isolation, and talk to
it in `records.replays`, through the `exchange` folder. In that process `start` sets up `standins` for the peers and
the GPUs, and one player of `runtime`, which feeds the recorded steps: to confirm the fault, for `diagnosis`, `leaks` or
`spikes`, or to `scan`. Each of `scan`, `diagnosis` and `runtime` imports only those after it.
"""
