"""The names of a host's package, under the front end that stands in for it."""

import importlib.util
import sys
from types import ModuleType


def lend_modules(host: ModuleType, package: str) -> None:
    """So that `import package.name` finds the host's public module, unless there is one here."""
    for name, module in list(sys.modules.items()):
        path = name.removeprefix(f"{host.__name__}.")
        if path != name and not any(part.startswith("_") for part in path.split(".")):
            first = f"{package}.{path.partition('.')[0]}"
            if "." in path or not (first in sys.modules or importlib.util.find_spec(first)):
                sys.modules.setdefault(f"{package}.{path}", module)
