"""A rank loads only the objects that were signed with its key."""

import os
import subprocess
import sys

RANK = """
import pathlib, sys
from rollstream.learner.parallel.signing import sign_objects
from rollstream.learner.parallel.world import World
from rollstream.schemas.errors import RollstreamError

class Touches:
    def __reduce__(self):
        return pathlib.Path.touch, (pathlib.Path(sys.argv[1]),)

world = World(60)
assert world.gather_objects(world.rank) == [0, 1]
if world.rank == 0:
    sign_objects(b"another key")
try:
    world.scatter(None if world.rank else [None, Touches()])
except RollstreamError as error:
    print(error)
world.leave()
"""


def test_an_object_without_the_runs_signature_is_not_loaded(tmp_path):
    (tmp_path / "key").write_text("the run's key")
    group = {
        "WORLD_SIZE": "2",
        "CUDA_VISIBLE_DEVICES": "",
        "ROLLSTREAM_RANK_STORE": str(tmp_path / "store"),
        "ROLLSTREAM_RANK_KEY_FILE": str(tmp_path / "key"),
    }
    command = [sys.executable, "-c", RANK, tmp_path / "touched"]
    ranks = [
        subprocess.Popen(command, env=os.environ | group | {"RANK": rank}, stdout=subprocess.PIPE)
        for rank in "01"
    ]
    try:
        said = [each.communicate(timeout=120)[0] for each in ranks]
    finally:
        for each in ranks:
            each.kill()
            each.wait()
    assert b"without the run's signature" in said[1]
    assert not (tmp_path / "touched").exists()
