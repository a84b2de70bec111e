"""Room for thousands of requests in flight, each of which is an open file."""

import resource
from contextlib import suppress


def allow_many_connections() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    # macOS reports no limit, and then refuses more than 10,240.
    for wanted in (most, 10_240):
        with suppress(ValueError, OSError):
            return resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, most))
