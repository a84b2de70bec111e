import asyncio
import inspect
import time


async def until(condition, timeout=90):
    """The first truthy value of `condition()`, which may be async. The deadline only ends hangs."""
    deadline = time.monotonic() + timeout
    while True:
        value = condition()
        if inspect.isawaitable(value):
            value = await value
        if value:
            return value
        assert time.monotonic() < deadline, f"Still false: {inspect.getsource(condition).strip()}"
        await asyncio.sleep(0.03)
