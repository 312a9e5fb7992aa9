"""Bundles on disk: the daemon's store, and captures that no daemon has taken yet."""
