"""How a role is started: `python -P -m rollstream.workers ROLE`, with the config in a variable."""

import logging
import os
import sys

from rollstream.common.imports import allow_imports_from
from rollstream.common.text import RedactedStream
from rollstream.common.tuning import collect_less_often, importing
from rollstream.processes import process
from rollstream.processes.masked_log import OWN_LINE_END
from rollstream.state.named_files import watch_named_files
from rollstream.workers import main_of

if __name__ == "__main__":
    collect_less_often()
    handler = logging.StreamHandler()
    handler.terminator = OWN_LINE_END
    process.log_to(handler)
    sys.stdout, sys.stderr = RedactedStream(sys.stdout), RedactedStream(sys.stderr)
    with importing():
        config, main = process.given_config(), main_of(sys.argv[1])
    for folder in config.run.import_path:
        allow_imports_from(folder)
    if sys.argv[1] in ("rollout", "evaluator"):
        watch_named_files(config)
    code = process.run(main(config, *sys.argv[2:]))
    sys.stdout.flush()
    # A thread that is stuck in a collective must not keep the process alive.
    os._exit(code)
