"""One module per family of rows. Each lists its rows in `ROWS`."""

import importlib
import pkgutil


def all_rows():
    modules = (
        importlib.import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__)
    )
    return {row.name: row for module in modules for row in module.ROWS}
