"""Signs the objects that ranks send each other.

torch pickles them, and loading a pickle can run code. gloo checks no peer, so a rank loads only
what was signed with the run's key.
"""

import hmac
import io
import pickle
from typing import Any

from torch.distributed import distributed_c10d

from rollstream.schemas.errors import RollstreamError

_SIGNATURE_BYTES = 32


def sign_objects(key: bytes) -> None:
    """Covers all of this process's collectives on objects, also those of torch's checkpoints."""

    class SignedFile:
        def __init__(self, file: io.BytesIO) -> None:
            self._file = file

        def dump(self, value: Any) -> None:
            data = pickle.dumps(value)
            self._file.writelines([hmac.digest(key, data, "sha256"), data])

        def load(self) -> Any:
            signature, data = self._file.read(_SIGNATURE_BYTES), self._file.read()
            if not hmac.compare_digest(signature, hmac.digest(key, data, "sha256")):
                raise RollstreamError(
                    "A rank was sent a message without the run's signature, and did not read it. "
                    "Check that all the learner's machines have the same run.dir, and that no "
                    "other run uses its learner.rendezvous."
                )
            return pickle.loads(data)

    # torch has no public way to choose how objects are encoded.
    vars(distributed_c10d).update(_pickler=SignedFile, _unpickler=SignedFile)
