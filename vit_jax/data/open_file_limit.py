"""Recognises that a process has run out of open files, so that the data isn't blamed for it."""

import errno
import os
import resource
import sys


class OutOfFilesError(OSError):
    """The process may open no more files. This is no `UserError`, so no reader skips it."""

    def __init__(self) -> None:
        super().__init__(
            f"{os.strerror(errno.EMFILE)}: this process may have {limit()}. Raise that with "
            "`ulimit -n`, or lower --config.workers."
        )


def limit() -> int:
    """Returns how many files this process may have open."""
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return sys.maxsize if soft == resource.RLIM_INFINITY else soft


def raise_if_exhausted(error: BaseException) -> None:
    """Raises `OutOfFilesError` if `error` says that too many files are open."""
    # ArrayRecord and Arrow give no errno, only its text. The text of ENFILE starts the same way.
    if os.strerror(errno.EMFILE) in str(error):
        raise OutOfFilesError from error
