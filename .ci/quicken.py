"""Shortens the start and the end of each interpreter in the environment whose Python runs this.

The tests start about a thousand of them. A second run changes nothing.
"""

import pickle
import sysconfig
from pathlib import Path

import transformers
from transformers.utils.import_utils import define_import_structure

# What `collect_less_often` does for Rollstream's own processes, for all others that a test starts.
COLLECT_LESS_OFTEN = (
    "import atexit, gc, os; 'PYTEST_VERSION' in os.environ and "
    "(gc.set_threshold(50_000, 20, 20), atexit.register(gc.freeze))\n"
)


def store_result(file: Path, call: str, result: object) -> None:
    """Has the file read the result of this call, in place of making it."""
    text = file.read_text()
    if call in text:
        stored = file.with_name("import_structure.pickle")
        stored.write_bytes(pickle.dumps(result))
        reading = f"__import__('pickle').loads(__loader__.get_data({str(stored)!r}))"
        edited = file.with_suffix(".new")
        edited.write_text(text.replace(call, reading))
        edited.replace(file)


Path(sysconfig.get_path("purelib"), "rollstream_tests.pth").write_text(COLLECT_LESS_OFTEN)

# At each import, transformers reads the source of all its models twice, to list their names.
models = Path(transformers.__file__).with_name("models")
list_names = define_import_structure.__wrapped__
store_result(
    models.with_name("__init__.py"),
    'define_import_structure(Path(__file__).parent / "models", prefix="models")',
    list_names(models, prefix="models"),
)
store_result(models / "__init__.py", "define_import_structure(_file)", list_names(models))
