"""How lastgood sees a script. `registry` lists every patch, and each calls the step tracker through `boundary`.

A patch calls the original whatever the tracker and its observers do.
"""
