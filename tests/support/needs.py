import os

import pytest


def missing(what):
    """Skip on a developer's machine. CI must have everything but a GPU."""
    if os.environ.get("CI"):
        pytest.fail(f"CI lacks {what}")
    pytest.skip(f"needs {what}")
