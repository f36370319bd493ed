"""Learn from `squeue` that a Slurm job has ended. submitit asks `sacct`, which needs a cluster that keeps accounts."""

import os

from submitit.slurm.slurm import SlurmInfoWatcher

_FINAL = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "OUT_OF_MEMORY", "DEADLINE")


class QueueWatcher(SlurmInfoWatcher):
    """A job has ended when it shows a final state, or is not in the queue though its array has been seen there."""

    def _make_command(self) -> list[str] | None:
        if not self._registered - self._finished:
            return None
        return ["squeue", "--noheader", "--all", "--array", "--states=all", f"--user={os.getuid()}", "--format=%i|%T"]

    def read_info(self, string: bytes | str) -> dict[str, dict[str, str]]:
        lines = (string if isinstance(string, str) else string.decode(errors="replace")).splitlines()
        listed = {job: state for job, _, state in (line.strip().partition("|") for line in lines)}
        # The waiting jobs of an array lose their own lines when they are cancelled.
        arrays = {job.partition("_")[0] for job in (*self._info_dict, *listed)}
        states = {job: "ENDED" for job in self._registered - self._finished if job.partition("_")[0] in arrays}
        # submitit takes any state that it does not know, such as SUSPENDED, for a final one.
        states |= {job: state if state in _FINAL else "RUNNING" for job, state in listed.items()}
        return {job: {"State": state} for job, state in states.items()}
