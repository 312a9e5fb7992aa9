"""Reads incidents from the state folder, from daemons or from an archive. A caller need not know which."""
