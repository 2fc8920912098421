"""What MLflow's scoring server does not do for a model: limits, `data:` URIs, and its version.

The server parses a request before the model sees it, and has no hook for that. So its function
`invocations` is wrapped, in a process that is that server.
"""

import json
import re
import sys
from contextlib import suppress
from typing import Any

from mlflow.exceptions import MlflowException

from capsight.utils.limits import MAX_REQUEST_BYTES, MAX_REQUEST_DEPTH

DATA_URI = rb"data:[\w.+/\\=;-]{0,100};base64,"
_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"', re.DOTALL)
_MOST_BRACKETS = 100_000
_SERVER = "mlflow.pyfunc.scoring_server"


def refusal(message: str) -> MlflowException:
    """MLflow's server answers this with status 400, and the message."""
    return MlflowException.invalid_parameter_value(message)


def guard_requests() -> None:
    server: Any = sys.modules.get(_SERVER)
    if server is None or hasattr(server.invocations, "is_guarded"):
        return
    plain = server.invocations

    def invocations(data: bytes | str, content_type: str | None, model: Any, schema: Any) -> Any:
        if not (identity := _identity(model)):
            return plain(data, content_type, model, schema)
        if len(data) > MAX_REQUEST_BYTES:
            limit = f"The request is over the limit of {MAX_REQUEST_BYTES // 2**20} MiB. Split it."
            return server.InvocationsResponse(
                json.dumps({"message": limit}), 413, "application/json"
            )
        if "json" in (content_type or ""):
            data = data.encode() if isinstance(data, str) else data
            _check_depth(data)
            data = re.sub(rb'(?<!\\)"' + DATA_URI, b'"', data)
        answer = plain(data, content_type or "", model, schema)
        if answer.status != 200:
            return answer
        return answer._replace(
            response=f'{answer.response[:-1]}, "model": {json.dumps(identity)}}}'
        )

    vars(invocations)["is_guarded"] = True
    server.invocations = invocations


def _identity(model: Any) -> dict[str, Any] | None:
    """The served version, or None for a model that is not capsight's."""
    with suppress(NotImplementedError):
        return getattr(model.get_raw_model(), "identity", None)
    return None


def _check_depth(data: bytes) -> None:
    depth = 0
    for count, bracket in enumerate(re.finditer(rb"[\[\]{}]", _STRING.sub(b"", data))):
        depth += 1 if bracket[0] in b"[{" else -1
        if depth > MAX_REQUEST_DEPTH or count > _MOST_BRACKETS:
            raise refusal(
                f"The request is nested deeper than {MAX_REQUEST_DEPTH} levels, or has too many "
                "parts. Send a list of records."
            )
