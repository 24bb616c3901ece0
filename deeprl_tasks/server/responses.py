"""Building responses, and refusing one request without ending the client's stream."""

from typing import Any

from deeprl_tasks.tasks.rpc.protocol import DecodeError, codes, pb

_LONGEST_MESSAGE = 2000


class Refusal(Exception):
    """Becomes the error response to a request. ``code`` is one of ``google.rpc.Code``."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message[:_LONGEST_MESSAGE].encode(errors="backslashreplace").decode())
        self.code = code

    def response(self) -> bytes:
        return serialised_response(error={"code": self.code, "message": str(self)})


def serialised_response(**payload: object) -> bytes:
    response: bytes = pb.EnvironmentResponse(**payload).SerializeToString()
    return response


def parsed_request(message: bytes) -> Any:
    try:
        return pb.EnvironmentRequest.FromString(message)
    except DecodeError:
        raise Refusal(codes.INVALID_ARGUMENT, "The message is not an EnvironmentRequest.") from None
