"""The spool: one folder per rank, written by the hook and read by the relay, which outlives the rank.

Small records go into fixed rings in mapped files, where a slot counts once its commit word is written.
Each batch is a file of its own, which counts once a record names it; names are never reused.
Nothing here imports torch. The format is private to one release.
"""
