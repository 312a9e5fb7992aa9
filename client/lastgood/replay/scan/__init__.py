"""Lists every sample of a dataset that would fail: by limits where they are known, else by guarded steps."""
