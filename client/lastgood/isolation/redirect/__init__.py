"""Copy-on-write for Python's file calls, for where the kernel gives no overlay.

`tree` maps the paths that the script sees to real ones, `calls` rebuilds the os functions on it, and
`libraries` does the same for libraries that open files natively. All state is on disk, so that loader
workers see the same files as their rank.
"""
