"""How fast the harness answers and plans, and whether the supervisor's memory grows with a run. Needs no GPU.

python benchmarks/harness.py [--repeats 5] [--cases 1000 6000]
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

# The supervisor's own peak, without its worker's. The bare Provider declines at once, so thousands of cases pass.
_SUPERVISE = """
import resource, sys
from gemmexp.cli import main
main(sys.argv[1:])
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, file=sys.stderr)
"""
# Freezing what torch has loaded spares the worker a slow collection after each case.
_DECLINES = "import gc; from gemmexp import Provider; gc.freeze()"


def _m(values: int) -> str:
    return f"m=[{','.join(map(str, range(1, values + 1)))}]"


def _shapes(count: int) -> str:
    return f"shapes=[{','.join(f'w{index}:{16 * index}:16' for index in range(1, count + 1))}]"


def _wall_s(arguments: Sequence[str], status: int, repeats: int) -> tuple[float, str]:
    """The median time of the whole command, and its output."""
    times_s = []
    for _ in range(repeats):
        start_s = time.perf_counter()
        done = subprocess.run([sys.executable, "-m", "gemmexp", *arguments], capture_output=True, text=True)
        times_s.append(time.perf_counter() - start_s)
        if done.returncode != status:
            sys.exit(f"gemmexp {arguments[0]} exited with {done.returncode}: {done.stderr}")
    return statistics.median(times_s), done.stdout


def _supervisor_mb(cases: int) -> tuple[float, int]:
    """The peak resident memory, and the cases that were journalled."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "provider").mkdir()
        (folder / "provider/declines.yaml").write_text("_target_: declines.Provider")
        (folder / "declines.py").write_text(_DECLINES)
        arguments = ["--config-dir", name, "provider=declines", "baseline=false", "device=cpu", f"output_dir={name}"]
        command = [sys.executable, "-c", _SUPERVISE, *arguments, _shapes(10), _m(cases // 10)]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        journalled = sum(len(file.read_bytes().splitlines()) for file in folder.glob("runs/*/journal.jsonl"))
    return int(done.stderr.split()[-1]) / (2**20 if sys.platform == "darwin" else 2**10), journalled


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=5, help="of each timed command")
    parser.add_argument("--cases", type=int, nargs="*", default=[1000, 5000, 10000, 20000], help="in each measured run")
    options = parser.parse_args()
    print(f"--help: {_wall_s(['--help'], 0, options.repeats)[0]:.2f} s")
    print(f"a config error: {_wall_s(['recipe=fp8_block', 'm=0'], 2, options.repeats)[0]:.2f} s")
    for name, extra in {"dense": [], "grouped": ["op=grouped", "groups=32", "routing=zipf"]}.items():
        wall_s, output = _wall_s(["plan", "--format", "json", _shapes(10), _m(1000), *extra], 0, options.repeats)
        print(f"planning {len(json.loads(output)):,} {name} cases: {wall_s:.2f} s")
    for cases in options.cases:
        peak_mb, journalled = _supervisor_mb(cases)
        print(f"the supervisor's peak memory over {journalled:,} cases: {peak_mb:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
