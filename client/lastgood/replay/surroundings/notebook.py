"""The program of a notebook's replay: the cells that its kernel ran, in that order."""

import sys

from lastgood.replay.surroundings.inside import surroundings


def run_cells() -> None:
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    if not (cells := surroundings().cells):
        sys.exit("the notebook's cells are not at hand: they are kept only on the machine that ran them")
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    shell.enable_gui = lambda gui=None: None  # type: ignore[method-assign]  # `%matplotlib` asks for it
    for cell in cells:
        shell.run_cell(cell, store_history=True)
