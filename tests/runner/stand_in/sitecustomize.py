"""With this folder on the path, a worker gets the bench below: it loads no torch, and its clock and GPUs are made up.

The file `machine.json` in the working folder may name the GPU (`device`), list GPUs that are `absent`, give
the `free_bytes` of each, and make them `exclusive` to one process.
"""

import importlib.abc
import importlib.util
import sys
from pathlib import Path


class _StandIn(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if name == "gemmexp.measure.bench":
            return importlib.util.spec_from_file_location(name, Path(__file__).with_name("scripted_bench.py"))
        return None


sys.meta_path.insert(0, _StandIn())
