"""One replacement of a function of torch's, a framework's or Python's."""

import functools
import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from lastgood.system.imports import when_imported


class Patch(NamedTuple):
    target: str  # "module:attribute.path"
    wrap: Callable[[Any], Any]  # from the original to its replacement
    purpose: str
    is_optional: bool = False  # its module is left for the script to import, and may lack the target

    def find(self, module: ModuleType | None = None) -> tuple[Any, str]:
        """The owner and name of the attribute. Raises ImportError or AttributeError if there is none."""
        module_name, _, path = self.target.partition(":")
        *owners, name = path.split(".")
        owner = functools.reduce(getattr, owners, module or importlib.import_module(module_name))
        getattr(owner, name)
        return owner, name

    def apply(self) -> None:
        if self.is_optional:
            when_imported(self.target.partition(":")[0], self._put_in_place)
        else:
            self._put_in_place(None)

    def apply_everywhere(self) -> None:
        """Applies the patch, also in the modules that have imported the function by name."""
        owner, name = self.find()
        replacement = self.wrap(original := getattr(owner, name))
        for module in list(sys.modules.values()):
            if module is owner or (type(module) is ModuleType and vars(module).get(name) is original):
                setattr(module, name, replacement)

    def _put_in_place(self, module: ModuleType | None) -> None:
        try:
            owner, name = self.find(module)
        except AttributeError:
            if self.is_optional:
                return
            raise
        setattr(owner, name, self.wrap(getattr(owner, name)))
