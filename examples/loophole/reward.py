"""The task is to name the prompt's first digit, once."""


def careless(completion: str, answer: str) -> float:
    """A point for the answer. The loophole: saying it twice earns two."""
    return completion.split().count(answer)


def mended(completion: str, answer: str) -> float:
    return completion.split().count(answer) == 1
