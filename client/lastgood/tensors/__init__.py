"""Reads torch's tensors and the random generators. Most private torch APIs are in `torch_private`."""
