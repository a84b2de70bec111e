import re


def last_integer(completion: str, answer: str) -> float:
    """1 if the last integer in the reply is the answer."""
    return float(re.findall(r"\d+", completion)[-1:] == [answer])
