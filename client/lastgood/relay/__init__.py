"""The relay: one small torch-free process per rank, in its own session.

It tails the spool, watches the rank, seals captures, talks gRPC, and runs a replay when the daemon orders one.
grpcio stays out of the rank because it crashes forked loader workers.
"""
