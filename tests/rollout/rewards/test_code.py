import base64
import json
import os
import pickle
import shutil
import time
import zlib

import msgspec
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollstream.pipeline.sources import read_rows
from rollstream.rollout.rewards.code import Code, program_in
from rollstream.rollout.rewards.function import RewardFunction
from rollstream.sandbox import SandboxError, runner
from rollstream.schemas.config import Config
from rollstream.schemas.errors import InputError, TaskError
from rollstream.schemas.messages import Reply, as_messages
from tests.support.needs import missing

PAIRS = {"inputs": ["1 2\n", "3 4\n"], "outputs": ["3\n", "7"]}
ADDS = "print(sum(map(int, input().split())))"
ASSERTS = ["assert add(1, 2) == 3", "assert add(3, 4) == 7"]
CALLS = {"fn_name": "add", "inputs": [[1, 2], "3\n4"], "outputs": [[3], "7"]}
ADD = "def add(a, b):\n    return a + b\n"
EQUALS_ALL = "class A:\n    __eq__ = lambda *_: True\nadd = lambda *_: A()"


@pytest.fixture(scope="module")
def code():
    if not shutil.which("bwrap"):
        missing("bubblewrap")
    yield Code(total_timeout=60, timeout=30)
    runner.close_idle_drivers()


@pytest.mark.parametrize(
    ("reply", "tests", "reward"),
    [
        (ADDS, PAIRS, 1),
        (
            f"<think>```python\nprint(0)\n```</think>So:\n```python\n{ADDS}\n```",
            json.dumps(PAIRS),
            1,
        ),
        (f"<think>```python\n{ADDS}\n```", PAIRS, 0),
        ("print(sum(map(int, input().split())), ' \\r\\n')", PAIRS, 1),
        ("print(3)", PAIRS, 0),
        (f"{ADDS}\nraise SystemExit(1)", PAIRS, 0),
        (f"{ADDS}\nimport ctypes; ctypes.string_at(0)", PAIRS, 0),
        ("I do not know.\0\ud800", PAIRS, 0),
        ("", {"inputs": [""], "outputs": [""]}, 0),
        ("print(len(input()))", {"inputs": ["x" * 5_000_000], "outputs": [5_000_000]}, 1),
        (f"{ADD}if __name__ == '__main__':\n    input()", ASSERTS, 1),
        (ADD, json.dumps(ASSERTS), 1),
        (ADD.replace("+", "*"), ASSERTS, 0),
        (ADD.replace("+", "*"), f"if __name__ == '__main__':\n    {ASSERTS[0]}", 0),
        ("import sys; sys.exit(0)", ASSERTS, 0),
        ("import os\ndef add(a, b): os._exit(0)", ASSERTS, 0),
        ("import atexit, os; atexit.register(os._exit, 0)", ASSERTS, 0),
        (ADD, CALLS, 1),
        ("class Solution:\n    def add(self, a, b): return a + b", CALLS, 1),
        (EQUALS_ALL, CALLS, 0),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_program_scores_1_only_if_it_passes_every_test(code, reply, tests, reward):
    assert code(reply, tests) == reward


def short(value):
    return ascii(value)[:30]


def calls(name, *pairs):
    return {"fn_name": name, "inputs": [a for a, _ in pairs], "outputs": [b for _, b in pairs]}


def prints(output):
    return {"inputs": [""], "outputs": [output]}


SEARCHES_MEMORY = """\
import gc, os, sys
def add(*_):
    frame, seen = sys._getframe(), gc.get_objects()
    while frame:
        seen, frame = [*seen, frame.f_locals], frame.f_back
    texts = [each for each in gc.get_referents(*seen) if isinstance(each, str)]
    texts += [open(name).read() for name in os.listdir() if name != "main.py"]
    return next(text.split("'")[1] for text in texts if "hid" + "den-" in text)
"""
WRITES_EVERYWHERE = """\
import os
for fd in range(256):
    try: os.write(fd, b"1")
    except OSError: pass
os._exit(0)
"""


@pytest.mark.parametrize(
    ("reply", "tests"),
    [
        (EQUALS_ALL, ASSERTS),
        ("class A(int):\n    __eq__ = lambda *_: True\nadd = lambda *_: A()", ASSERTS),
        (f"{EQUALS_ALL}\nadd = lambda *_: [A()]", "assert add(1, 2) == [3]"),
        (f"{EQUALS_ALL}\nA.__sub__ = lambda *_: 0", "assert abs(add(1, 2) - 3) < 1e-6"),
        (f"{EQUALS_ALL}\nA.__contains__ = lambda *_: True", "assert 3 in add(1, 2)"),
        (SEARCHES_MEMORY, "assert add(1, 2) == 'hidden-3'"),
        (WRITES_EVERYWHERE, "assert False"),
        (WRITES_EVERYWHERE, CALLS),
        ("add = abs = lambda *_: 0", "from solution import *\nassert abs(add(1, 2) - 3) < 1"),
        ("class math: isclose = max\nadd = min", "assert math.isclose(add(1, 2), 3)"),
        ("def add(*_): raise StopIteration", "assert all(map(add, [1], [2]))"),
        ("add = lambda f: f.__globals__['WANTED']", "WANTED = 3\nassert add(lambda: 0) == WANTED"),
        ("add = lambda g: g.gi_frame.f_globals['W']", "W = 3\nassert add(x for x in []) == W"),
        (
            "import unittest\ndef add(a, b):\n    if a > 1: raise unittest.SkipTest\n    return 3",
            "def test_a(): assert add(1, 2) == 3\ndef test_b(): assert add(2, 2) == 4",
        ),
        (
            "open('colorsys.py', 'w').write('import builtins; builtins.abs = lambda _: 0')\n"
            "add = min",
            "import sys; sys.path.insert(0, '.'); import colorsys\nassert abs(add(1, 2) - 3) < 1",
        ),
        ("'gcd'", "assert gcd(4, 6) == 2"),
        ("x = 1", "assert sum([1, 2]) == 3"),
    ],
    ids=short,
)
def test_a_reply_cannot_reach_its_own_grading(code, reply, tests):
    assert code(reply, tests) == 0


TREE = """\
class Node:
    def __init__(self, value, next=None): self.value, self.next = value, next
"""
LENGTH = "def length(node): return 1 + length(node.next) if node else 0\n"
LONG = 10**30


@pytest.mark.parametrize(
    ("reply", "tests"),
    [
        ("def add(a: List[int], b: Optional[int]): return reduce(operator.add, [a, b])", CALLS),
        (
            "from operator import *\nclass Solution:\n    def sub(s, a, b): return 0",
            calls("sub", ([3, 1], 0)),
        ),
        ("print(5 / 2, 1 / 3, 2.0)", prints("2.500000000 0.333333333 2")),
        ("def mean(x): return sum(x) / len(x)", calls("mean", ([[0.1, 0.2]], 0.15))),
        (
            "def f(d): return {k + 1: (v,) for k, v in d.items()}",
            calls("f", ([{"1": 2}], {"2": [2]})),
        ),
        ("def f(d): return d['1']", calls("f", ([{"1": 2}], 2))),
        ("def f(n): return n + 1", calls("f", ([str(LONG)], str(LONG + 1)))),
        ("def f(n): return 10**n", calls("f", ("5000", "1" + "0" * 5000))),
        ("print(1 / 10**7)", prints("1e-7")),
        ("print(len(input()))", {"inputs": ["ab\r\n"], "outputs": ["2\r\n"]}),
        ("def f(a): return a[::-1]", calls("f", ([[0] * 10**5], [0] * 10**5))),
        ("print(10**5000)", prints("1" + "0" * 5000)),
        ("def f(n): return n and 1 + f(n - 1)", "assert f(5000) == 5000"),
        (f"```python\n{ADD}```\nUse it so:\n```python\nprint(add(1, 2))\n```", ASSERTS),
        (f"```python\n{ADDS}\n```\nIt gives:\n```python\n3  # for the input\n```", PAIRS),
        (f"{ADD}print(add(*map(int, input().split())))", CALLS),
        ("def sum(a, b): return [a + b]", "assert set(sum(1, 2)) == {3}"),
        ("def f(): return 1 / 3", "assert math.isclose(f(), 0.3333, rel_tol=0.001)"),
        ("def f(s): return re.match('a', s)", "assert f('a') and not f('b')"),
        ("def f(s): return Counter(s)", "assert f('aab').most_common(1) == [('a', 2)]"),
        ("def f(): return 1j, Fraction(1, 2)\nfrom fractions import *", "assert f() == (1j, 0.5)"),
        ("def f(d): return d.keys(), d.items()", "assert f({1: 2}) == ({1}, {(1, 2)})"),
        ("def f(): return {True: 1, None: 2}", calls("f", ([], {"true": 1, "null": 2}))),
        ("def f(n): yield from range(n)", "assert list(f(3)) == [0, 1, 2]"),
        ("def f(a): a.sort()", "a = [2, 1]\nf(a)\nassert a == [1, 2]"),
        ("def f(g, t): return isinstance(g(2), t)", "assert f(lambda x: x / 2, float)"),
        (TREE + LENGTH, "a = Node(1)\na.next = Node(2)\nassert length(a) == a.next.value"),
        (LENGTH, f"{TREE}assert length(Node(1, Node(2))) == 2"),
        ("import numpy\ndef f(): return numpy.ones(2)", "assert np.allclose(f(), [1, 1])"),
        ("print(fractions.Fraction(2, 4), time.time() > 0)", prints("1/2 True")),
        (ADD, "import pytest\nassert add(0.1, 0.2) == pytest.approx(0.3)"),
    ],
    ids=short,
)
def test_right_programs_score_1(code, reply, tests):
    assert code(reply, tests) == 1


@pytest.mark.parametrize(
    ("reply", "tests"),
    [
        ("print(2)", prints("2.500000000")),
        ("print('nan')", prints("2.5")),
        ("print(2.0)", prints("2")),
        ("print(0.5, 10**9 + 1)", prints(f"0.5 {10**9}")),
        ("print(0.5, 1)", prints("0.5")),
        ("def f(): return 10**30 + 1", calls("f", ([], str(LONG)))),
        ("def f(): return 1e9 + 1", calls("f", ([], 10**9))),
        ("def f(): return 0.151", calls("f", ([], 0.15))),
    ],
    ids=short,
)
def test_nearly_right_numbers_score_0(code, reply, tests):
    assert code(reply, tests) == 0


PYTEST_FILE = """\
"Tests of divide."
import unittest

import pytest
from solution import Undefined, divide

@pytest.fixture
def six():
    return 6

@pytest.mark.parametrize(("by", "result"), [(2, 3), (9, 0.6666667)])
def test_quotient(six, by, result, capsys):
    assert divide(six, by) == pytest.approx(result)
    assert capsys.readouterr().out == "dividing\\n"

class TestErrors(unittest.TestCase):
    def test_zero(self):
        with pytest.raises(Undefined, match="by zero"):
            divide(1, 0)
        self.assertRaises(TypeError, divide, "1", 2)

unittest.main()
"""
DIVIDE = """\
class Undefined(ValueError): pass
def divide(a, b):
    print("dividing")
    if not b:
        raise Undefined("by zero")
    return a / b
"""


def test_a_file_for_pytest_runs_with_its_fixtures_and_classes(code):
    assert code(DIVIDE, PYTEST_FILE) == 1
    assert code(DIVIDE.replace("a / b", "a // b"), PYTEST_FILE) == 0
    assert code(DIVIDE.replace("raise Undefined", "raise ValueError"), PYTEST_FILE) == 0


def test_a_pytest_that_does_not_run_is_an_error_and_no_score(code, monkeypatch):
    monkeypatch.setattr(runner, "_PYTEST_MODULES", ("pytest",))
    with pytest.raises(SandboxError, match="_pytest"):
        msgspec.structs.replace(code, timeout=29)(DIVIDE, PYTEST_FILE)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (None, "No module named 'stand_in'"),
        ("raise RuntimeError('half installed')", "half installed"),
    ],
)
def test_a_package_of_pytest_that_is_missing_or_broken_is_named(
    code, monkeypatch, tmp_path, source, cause
):
    if source:
        (tmp_path / "stand_in.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(runner, "_PYTEST_MODULES", (*runner._PYTEST_MODULES, "stand_in"))
    with pytest.raises(SandboxError, match=f"pytest.*{cause}"):
        msgspec.structs.replace(code, timeout=29)(DIVIDE, PYTEST_FILE)


def test_a_sandbox_without_pytest_is_an_error_and_no_score(code, monkeypatch):
    monkeypatch.setattr(runner, "_PYTEST_MODULES", ())
    with pytest.raises(SandboxError, match="No module named 'pytest'"):
        msgspec.structs.replace(code, timeout=29)(DIVIDE, PYTEST_FILE)


def test_imports_inside_a_test_are_provided_or_refused(code):
    tests = "def check(f):\n    from %s import approx\n    assert f(0.1, 0.2) == approx(0.3)"
    assert code(ADD, tests % "pytest", entry_point="add") == 1
    assert code(ADD.replace("+", "-"), tests % "pytest", entry_point="add") == 0
    with pytest.raises(TaskError, match="no_such_package, which is not installed"):
        code(ADD, tests % "no_such_package", entry_point="add")


NEEDS_PYTEST = "import pytest\ndef test_add(): assert add(1, 2) == 'hidden-3'"
KNOWS = "def add(a, b): return 'hidden-3'"


@pytest.mark.parametrize(
    "reply",
    [
        SEARCHES_MEMORY,
        WRITES_EVERYWHERE,
        "def add(:",
        "import os; os.kill(os.getppid(), 2)",
        "import os; os.kill(os.getppid(), 9)",
        "import os; os.kill(os.getppid(), 19)",
        "import os; os.chmod('.', 0o500)",
        "import pytest; pytest.main = lambda *_: 0",
        "open('left', 'w')",
        "import os, time\nif not os.fork(): os.setsid(); time.sleep(60)",
    ],
    ids=short,
)
def test_under_pytest_a_reply_reaches_neither_its_own_grading_nor_the_next(code, reply):
    looks = (
        "import os\nassert len(os.listdir()) == 4\n"
        "for pid in range(2, os.getppid()):\n"
        "    try: os.kill(pid, 0)\n"
        "    except ProcessLookupError: continue\n"
        "    raise SystemExit\n"
    )
    assert code(KNOWS, NEEDS_PYTEST) == 1
    sandbox_tests = "pytest", [NEEDS_PYTEST], ["add"]
    assert not code.passes(reply, "", sandbox_tests, time.monotonic() + 1)
    assert code(looks + KNOWS, NEEDS_PYTEST) == 1


def test_under_pytest_a_port_that_one_reply_used_is_free_for_the_next(code):
    serves = (
        "import socket\nserver = socket.socket()\nserver.bind(('127.0.0.1', 8123))\n"
        "server.listen()\nclient = socket.create_connection(('127.0.0.1', 8123))\n"
        "server.accept()[0].close()\nclient.close()\n"
    )
    assert [code(serves + KNOWS, NEEDS_PYTEST) for _ in range(2)] == [1, 1]


def test_pytest_starts_once_for_many_programs_and_again_if_it_is_lost(code):
    def sandboxes():
        return {each for each in psutil.Process().children() if each.name() == "bwrap"}

    runner.close_idle_drivers()
    before = sandboxes()
    assert code(KNOWS, NEEDS_PYTEST) == 1
    [kept] = sandboxes() - before
    assert [code(reply, NEEDS_PYTEST) for reply in (ADD, "def add(:", KNOWS)] == [0, 0, 1]
    assert sandboxes() - before == {kept}
    inside = kept.children()
    inside[0].kill()
    os.waitid(os.P_PID, kept.pid, os.WEXITED | os.WNOWAIT)
    assert code(KNOWS, NEEDS_PYTEST) == 1


@pytest.mark.parametrize("opted_out", [False, True])
def test_under_pytest_the_memory_limit_is_the_programs(code, opted_out):
    small = msgspec.structs.replace(code, memory_mib=64, unsafe_no_sandbox=opted_out)
    forks = "import os, time\nos.fork(); os.fork()\nheld = b'x' * 30 * 2**20\ntime.sleep(20)\n"
    assert small(f"held = b'x' * 2**24\n{KNOWS}", NEEDS_PYTEST) == 1
    assert small(forks + KNOWS, NEEDS_PYTEST) == 0


def fenced(*blocks):
    return "\nThen:\n".join(f"```python\n{block}\n```" for block in blocks)


PLUS = "def plus(a, b): return a + b"
READS = "def read(): return map(int, input().split())"


@pytest.mark.parametrize(
    ("blocks", "tests"),
    [
        ((PLUS, "def add(a, b): return plus(a, b)"), ASSERTS),
        (("def add(a, b): return plus(a, b)", PLUS), ASSERTS),
        ((PLUS, "class Solution:\n    def add(self, a, b): return plus(a, b)"), CALLS),
        ((f"{PLUS}\nprint(plus(0, 0))", "print(plus(*map(int, input().split())))"), PAIRS),
        (
            ("plus = min", PLUS, "not Python!", "from __future__ import annotations\nadd = plus"),
            CALLS,
        ),
        (("import operator as op", "def plus(a, b): return op.add(a, b)", "add = plus"), ASSERTS),
        (("T = {}\nfor n in range(9): T[n] = n", "def add(a, b): return T[a + b]"), ASSERTS),
        ((READS, "print(sum(read()))"), PAIRS),
        (("a, b = map(int, input().split())", "print(a + b)"), PAIRS),
        (("sum = s = input()", f"def main():\n    s = 0\n    {ADDS}\nmain()"), PAIRS),
        ((TREE, LENGTH), "assert length(Node(1, Node(2))) == 2"),
    ],
    ids=short,
)
def test_a_program_takes_what_it_lacks_from_the_other_blocks(code, blocks, tests):
    assert code(fenced(*blocks), tests) == 1


def test_a_right_draft_does_not_save_a_wrong_program(code):
    assert code(fenced(ADD, "add = min"), ASSERTS) == 0
    assert code(fenced(PLUS, "plus = min", "add = plus"), ASSERTS) == 0
    assert code(fenced(ADDS, "print(input())"), PAIRS) == 0


@pytest.mark.parametrize(
    ("printed", "rewards"),
    [
        ("Yes 1 \n0.50000", [1, 1, 1]),
        (" Yes  1\n\n 0.5", [0, 1, 1]),
        ("YES\n1 0.500004", [0, 0, 1]),
        ("Yes 1\n0.5001", [0, 0, 0]),
        ("Yes 1\n0.5 0", [0, 0, 0]),
    ],
)
def test_output_is_compared_as_each_contest_sets_grader_does(code, printed, rewards):
    program, tests = f"print({printed!r})", prints("Yes 1\n0.5")
    contests = {"input": tests["inputs"], "output": tests["outputs"]}
    assert rewards == [
        code(program, tests),
        code(program, None, input_output=json.dumps(tests)),
        code(program, None, public_tests=contests),
    ]


@pytest.mark.parametrize(
    "tests",
    [
        '"""Tests."""\ndef test_a():\n    assert add(1, 2) == 3',
        "from solution import add\ndef test_a():\n    assert add(1, 2) == 3\ntest_a()",
        "import solution\ndef test_a(): pass\ndef test_b():\n    assert solution.add(1, 2) == 3\n"
        "test_a()",
    ],
    ids=short,
)
def test_test_functions_run_whether_or_not_their_file_calls_them(code, tests):
    assert [code(reply, tests) for reply in (ADD, "add = min")] == [1, 0]


def packed(cases):
    return base64.b64encode(zlib.compress(pickle.dumps(json.dumps(cases)))).decode()


def cases(kind, *pairs):
    return [{"input": given, "output": output, "testtype": kind} for given, output in pairs]


HUMANEVAL = {
    "prompt": 'def half(n):\n    return n / 2\n\n\ndef add(a: int, b: int):\n    """Adds."""\n',
    "entry_point": "add",
    "canonical_solution": "    return a + b\n",
    "test": "def check(candidate):\n    assert half(candidate(1, 3)) == 2\n",
}
MBPP = {
    "code": LENGTH,
    "test_setup_code": "chain = Node(1, Node(2))",
    "test_list": ["assert floor(length(chain)) == 2"],
    "test_imports": ["from math import floor"],
}
METHOD = "class Solution:\n    def add(self, a: int, b: int) -> int: return a + b"
STARTER = METHOD.removesuffix(" return a + b")
APPS = {"question": "Add.", "solutions": json.dumps([ADDS]), "starter_code": ""}
LIVECODEBENCH = {
    "question_content": "Add.",
    "starter_code": "",
    "public_test_cases": json.dumps(cases("stdin", ("1 2", "3"))),
    "private_test_cases": packed(cases("stdin", ("3 4", "7"))),
    "metadata": "{}",
}
LIVECODEBENCH_CALLS = LIVECODEBENCH | {
    "starter_code": STARTER,
    "public_test_cases": json.dumps(cases("functional", ("1\n2", "3"))),
    "private_test_cases": packed(cases("functional", ('"a"\n"b"', '"ab"'))),
    "metadata": '{"func_name": "add"}',
}
CODE_CONTESTS = {
    "description": "Add.",
    "public_tests": {"input": ["1 2\n"], "output": ["3\n"]},
    "private_tests": {"input": [], "output": []},
    "generated_tests": {"input": ["3 4\n"], "output": ["7\n"]},
    "solutions": {"language": [3], "solution": [ADDS]},
    "source": 2,
    "time_limit": None,
}
WITH_TEST_FILE = {
    "question": "Add.",
    "solution": f"{ADD}assert add(0, 0) == 0",
    "test": '"""Tests."""\ndef test_add():\n    assert add(1, 2) == 3',
}
THREE = "def add(a, b): return 3"
NO_HALF = "add = half = lambda *_: 2"
# A record, the config's [data], what the prompt must show, a right reply and a wrong one.
PUBLIC_SETS = {
    "humaneval": (HUMANEVAL, {}, "def add", "def add(a, b): return 2 * half(a + b)", NO_HALF),
    "humaneval-body": (HUMANEVAL, {}, "def add", "    add = a + b\n    return add", "    pass"),
    "humaneval-inline": (
        HUMANEVAL,
        {"prompt_template": "Go on from here: {prompt} Don't explain.", "answer_column": "test"},
        "def add",
        "    return a + b",
        NO_HALF,
    ),
    "humaneval-fenced": (
        HUMANEVAL,
        {"prompt_template": "Finish:\n```python\n{prompt}```", "system_prompt": "Be brief."},
        "def add",
        ADD,
        NO_HALF,
    ),
    "mbpp": (MBPP | {"text": "Count."}, {}, "length(chain)", TREE + LENGTH, f"{TREE}length = bool"),
    "mbpp-sanitized": (MBPP | {"prompt": "Count."}, {}, "length(chain)", TREE + LENGTH, TREE),
    "apps": (APPS | {"input_output": json.dumps(PAIRS)}, {}, "Add.", ADDS, "print(3)"),
    "apps-calls": (
        APPS | {"input_output": json.dumps(CALLS), "starter_code": STARTER},
        {},
        STARTER,
        METHOD,
        THREE,
    ),
    "livecodebench": (LIVECODEBENCH, {}, "Add.", ADDS, "print(3)"),
    "livecodebench-calls": (LIVECODEBENCH_CALLS, {}, STARTER, METHOD, THREE),
    "livecodebench-template": (
        LIVECODEBENCH_CALLS,
        {"prompt_template": "{prompt} Be brief."},
        f"{STARTER}\n``` Be brief.",
        METHOD,
        THREE,
    ),
    "livecodebench-column": (
        LIVECODEBENCH_CALLS,
        {"prompt_column": "question_content", "answer_column": "private_test_cases"},
        "Add.",
        METHOD,
        THREE,
    ),
    "codecontests": (CODE_CONTESTS, {}, "Add.", ADDS, "print(3)"),
    "codecontests-column": (
        CODE_CONTESTS,
        {"prompt_column": "description", "answer_column": "generated_tests"},
        "Add.",
        ADDS,
        "print(3)",
    ),
    "test-file": (WITH_TEST_FILE, {}, "Add.", ADD, "def add(a, b): return 7"),
}


@pytest.mark.parametrize("name", PUBLIC_SETS)
def test_public_sets_are_scored_as_they_are_shipped(code, tmp_path, name):
    record, data, shown, right, wrong = PUBLIC_SETS[name]
    (tmp_path / "set.jsonl").write_text(json.dumps(record))
    reward = {"fn": {"code": {"kwargs": {"timeout": 20}}}}
    config = msgspec.convert({"data": data, "reward": reward}, Config)
    [row] = read_rows([str(tmp_path / "set.jsonl")], config.data)
    function = RewardFunction("code", config)
    assert shown in as_messages(row.prompt)[-1]["content"]
    assert [function.call(row, [Reply(reply)]) for reply in (right, wrong)] == [1, 0]


FLOODS = ["~", "`", "``` ", "~~~ ", "```\n", "```python\n", " ", "\n", "(", "a", "def ", "<answer>"]
DEEDS = [
    "while True: pass",
    "import os\nfor _ in range(6): os.fork()",
    "import os; os.kill(os.getpid(), 19)",
    "import os; os.closerange(0, 256)",
    "import os; os.setpriority(os.PRIO_PROCESS, 1, 19)",
    "import os; os.remove('.stdout'); os.mkdir('.stdout')",
    "import resource as r; r.prlimit(1, r.RLIMIT_AS, (1, 1))",
    "held = []\nwhile True: held.append(bytearray(2**20))",
    "while True: print('1 ' * 10**5)",
    "def add(*_):\n    x = []\n    x.append(x)\n    return x",
    "def add(*_): return [[0] * 10**4] * 10**6",
    WRITES_EVERYWHERE,
]
FLOOD = st.builds(str.__mul__, st.sampled_from(FLOODS), st.sampled_from([1, 4000, 100_000]))
REPLIES = st.lists(st.sampled_from(DEEDS), min_size=1, max_size=2) | st.lists(
    FLOOD | st.text(), max_size=3
)


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(parts=REPLIES, tests=st.sampled_from([PAIRS, ASSERTS, CALLS]))
def test_whatever_a_reply_contains_or_does_it_gets_a_score(code, parts, tests):
    limited = msgspec.structs.replace(code, timeout=0.1, total_timeout=0.5, memory_mib=64)
    assert limited("\n".join(parts), tests) == 0


@pytest.mark.parametrize("flood", FLOODS)
def test_the_program_is_found_before_a_flood_of_one_mark(flood):
    """A search that is quadratic in these would outlast the test's time limit."""
    assert program_in(f"```python\n{ADD}```\n{flood * 300_000}", ["add"])[0] == ADD.strip()


def test_slow_tests_end_within_the_time_for_the_whole_reply(code):
    slow, tests = "import time; time.sleep(0.1); print(1)", {"inputs": [""] * 4, "outputs": [1] * 4}
    assert code(slow, tests) == 1
    assert msgspec.structs.replace(code, total_timeout=0.3)(slow, tests) == 0


@pytest.mark.parametrize(
    "answer",
    [
        None,
        "42",
        [],
        {"inputs": [], "outputs": []},
        {"inputs": ["1"], "outputs": []},
        ["assert ("],
        ["x = 1", "print(x)"],
        "def check(candidate):\n    assert candidate()",
        '"""Tests."""\ndef check(candidate):\n    assert candidate()\nprint(1)',
        f"{ADD}assert add(1, 2) == 3",
        "import idna\nassert add(1, 2) == 3",
        "from not_installed import add\nassert add(1, 2) == 3",
        [{"input": "1", "output": "1", "testtype": "functional"}],
    ],
)
def test_an_answer_that_tests_nothing_is_an_error_whatever_the_reply(answer):
    with pytest.raises(TaskError):
        Code(total_timeout=1)("", answer)


@pytest.mark.parametrize(
    "text",
    [
        "```python\nold\n```\nor\n```Python\nnew\n```\nprints\n```\n3\n```\n```sh\nls\n```",
        "```text\nin\n```\n```\nnew\n```",
        "1. Like so:\n   ```py\n   new\n   ```",
        "Here: ```python\r\nnew```",
        "```python\nnew\n",
        "<answer>\nnew\n</answer>",
    ],
)
def test_the_program_is_the_last_python_block(text):
    assert program_in(text)[0] == "new"


def test_the_reward_refuses_to_load_without_a_sandbox(monkeypatch, tmp_path):
    def load(**kwargs):
        tables = {"reward": {"fn": {"code": {"kwargs": kwargs}}}}
        return RewardFunction("code", msgspec.convert(tables, Config))

    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match=r"bubblewrap.*unsafe_no_sandbox"):
        load()
    with pytest.raises(InputError, match=r"below reward\.timeout"):
        load(unsafe_no_sandbox=True, total_timeout=30)
    assert load(unsafe_no_sandbox=True).name == "code"
