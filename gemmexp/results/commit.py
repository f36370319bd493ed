"""Which commit the working folder was at when a row was measured."""

import subprocess

_HEAD = "# branch.oid "
_TIMEOUT_S = 10


def git_commit() -> str | None:
    """The full hash, then `-dirty` if a tracked file has changed. None where git knows of no commit."""
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    try:
        status = subprocess.run(command, capture_output=True, check=True, timeout=_TIMEOUT_S, errors="replace")
    except (OSError, subprocess.SubprocessError):
        return None
    lines = status.stdout.splitlines()
    commit = next((line.removeprefix(_HEAD) for line in lines if line.startswith(_HEAD)), "")
    if not commit.isalnum():  # "(initial)" before the first commit
        return None
    return commit if all(line.startswith("#") for line in lines) else f"{commit}-dirty"
