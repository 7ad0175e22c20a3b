"""Pauses the garbage collector while Python imports. `.ci/run` has every process of its environment load this.

The tests start hundreds of processes, which spend a fifth of their imports' time on collections that find nothing.
Outside imports, the collector runs as often as it does for users.
"""

import gc
import sys
from importlib import _bootstrap

_MANY_OBJECTS = 10_000
_find_and_load = _bootstrap._find_and_load


def _find_and_load_without_collecting(name, import_):
    if name in sys.modules or not gc.isenabled():
        return _find_and_load(name, import_)
    gc.disable()
    young_before, _, _ = gc.get_count()
    _bootstrap._find_and_load = _find_and_load  # nested imports need no wrapper
    try:
        return _find_and_load(name, import_)
    finally:
        _bootstrap._find_and_load = _find_and_load_without_collecting
        young, _, _ = gc.get_count()
        # Counting the frozen objects walks them all, so only a large import does it.
        if young - young_before > _MANY_OBJECTS and not gc.get_freeze_count():
            # This moves them all to the oldest generation, without looking at any.
            gc.freeze()
            gc.unfreeze()
        gc.enable()


_bootstrap._find_and_load = _find_and_load_without_collecting
