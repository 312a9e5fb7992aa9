"""The hook: what a rank records, and how it protects the run. `install` gives the step tracker its observers.

`recorder` directs `rank`, which writes the spool, `state`, which keeps batches and weights there, `health`, which
judges each step, and `screening`. `protector` directs `protection`. `peers` follows collectives; `device` is the GPU.
"""
