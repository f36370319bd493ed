"""The command line. A subcommand's module is imported only when it runs, so that `--help` answers at once."""

import contextlib
import errno
import gc
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from gemmexp.cli.arguments import parse
from gemmexp.spec.errors import InputError

EXIT_FAILED = 1
EXIT_BAD_INPUT = 2
EXIT_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name need not fit the locale's encoding.
    try:
        options = parse(sys.argv[1:] if arguments is None else arguments)
        module = import_module(f"{__name__}.{options.command}")
        if arguments is None:
            gc.freeze()  # The process is ours, and its modules need not be searched for garbage again and again.
        status: int = module.execute(options)
        sys.stdout.flush()
        return status
    except InputError as error:
        print(f"gemmexp: {error}", file=sys.stderr)
        return EXIT_BAD_INPUT
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            with contextlib.suppress(OSError):
                print(f"gemmexp: cannot write {error.filename or 'the output'}: {error.strerror}", file=sys.stderr)
        elif not isinstance(error, BrokenPipeError):  # as in `gemmexp plan | head`
            raise
        # Python flushes stdout again on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_FAILED
