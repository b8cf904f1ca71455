"""The limit on a process's open files."""

import resource


def raise_open_files_limit() -> None:
    """A stream takes two sockets, and the usual soft limit is 1,024."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2**20 if hard_limit == resource.RLIM_INFINITY else hard_limit
    resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard_limit))
