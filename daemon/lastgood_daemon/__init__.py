"""The node daemon and the command line. Nothing here imports torch, loads a pickle or runs user code."""
