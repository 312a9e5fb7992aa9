"""A watchdog for PyTorch training."""
