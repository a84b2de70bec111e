"""Tools are plain functions. The model reads their type hints and docstrings."""


def multiply(a: int, b: int) -> int:
    """Multiply two whole numbers.

    Args:
        a: The first factor.
        b: The second factor.
    """
    return int(a) * int(b)


def add(numbers: list[int]) -> int:
    """Add up whole numbers.

    Args:
        numbers: The terms of the sum.
    """
    return sum(numbers)
