"""Before a job with data=checkpoint is measured, run its model on the text and compute its layers' errors."""

import os
import signal
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable

from gemmexp.config.job import Job
from gemmexp.planning.axes import axes_of
from gemmexp.planning.real_data import Order, RealData
from gemmexp.spec.errors import InputError

_ATTEMPTS = 2
"""Which layers the text reaches is known only after the first."""


def capture(jobs: Iterable[Job]) -> None:
    """Does only what the cache lacks. The jobs of one model and text share a pass over its weights."""
    by_data = defaultdict(list)
    for job in jobs:
        if RealData.of(job.settings):
            by_data[job.settings.data].append(job)
    for same in by_data.values():
        settings = same[0].settings
        for attempt in range(_ATTEMPTS + 1):
            real = RealData.of(settings)
            if not real or not (layers := real.missing((job.settings, axes_of(job).shards) for job in same)):
                break
            if attempt == _ATTEMPTS:
                raise InputError(f"data=checkpoint: {real.capture.folder} cannot be written; set GEMMEXP_CACHE_DIR")
            doing = "Computing" if real.record else f"Running {settings.model.name} on {settings.text}, and computing"
            print(f"{doing} the errors of {len(layers)} layer(s), cached in {real.capture.folder}", file=sys.stderr)
            _run(Order(capture=real.capture, device=settings.device[0], top_k=settings.model.top_k, layers=layers))


def _run(order: Order) -> None:
    ended = subprocess.run(
        [sys.executable, "-P", "-m", "gemmexp.measure.checkpoint_errors"],
        input=order.model_dump_json().encode(),
        env=os.environ | {"USE_HUB_KERNELS": "0", "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        stdout=subprocess.PIPE,
    )
    if ended.returncode in (130, -signal.SIGINT):
        raise KeyboardInterrupt
    if ended.returncode:
        causes = {2: ended.stdout.decode(errors="replace").strip(), -signal.SIGKILL: "it was killed, likely for memory"}
        cause = causes.get(ended.returncode, "the model could not be run; its error is above")
        raise InputError(f"data=checkpoint: {cause}")
