"""Add prompts to a run from Python. Usage: python examples/enqueue.py CONFIG"""

import sys

import rollstream

rows = (
    {"prompt": f"What is {a}+{b}?", "answer": str(a + b)}
    for a in range(10, 20)
    for b in range(1, 10)
)
added, known = rollstream.enqueue(sys.argv[1], rows, source="two-digit-sums")
print(f"Added {added} tasks; the run had {known} already.")
