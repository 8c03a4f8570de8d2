"""The limit on a process's open files. Reaching it says nothing of the data."""

import errno
import os
import resource
import sys


class OutOfFilesError(OSError):
    """It is no `UserError`, so that nothing takes it for a bad file and goes on without that."""

    def __init__(self) -> None:
        super().__init__(
            f"{os.strerror(errno.EMFILE)}: this process may have {limit()}. Raise that with "
            "`ulimit -n`, or lower --config.workers."
        )


def limit() -> int:
    """How many files this process may have open."""
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return sys.maxsize if soft == resource.RLIM_INFINITY else soft


def raise_if_exhausted(error: BaseException) -> None:
    """Comes before an error is put down to a file. ArrayRecord and Arrow give only its text."""
    if os.strerror(errno.EMFILE) in str(error):  # ENFILE's starts with the same words.
        raise OutOfFilesError from error
