"""The messages and the service of lastgood.v1.

Generated modules import only on the protobuf and grpcio releases that made them, so the classes are built at
import from a descriptor set, in a private pool, and the service is wired from its descriptor.
"""

from pathlib import Path
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

DESCRIPTORS = Path(__file__).with_name("v1.binpb")

_file = descriptor_pb2.FileDescriptorSet.FromString(DESCRIPTORS.read_bytes()).file[0]
_pool = descriptor_pool.DescriptorPool()
_pool.AddSerializedFile(_file.SerializeToString())
_service = _file.service[0]
_build: Any = getattr(message_factory, "GetMessageClass", None) or message_factory.MessageFactory(_pool).GetPrototype  # type: ignore[attr-defined]
_classes = {
    kind.name: _build(_pool.FindMessageTypeByName(f"{_file.package}.{kind.name}")) for kind in _file.message_type
}

SERVICE = f"{_file.package}.{_service.name}"


def __getattr__(name: str) -> Any:
    """Each message class, such as `v1.RankReport`."""
    try:
        return _classes[name]
    except KeyError:
        raise AttributeError(name) from None


def _describe(method: Any) -> tuple[str, Any, Any]:
    shape = "_".join("stream" if streams else "unary" for streams in (method.client_streaming, method.server_streaming))
    return shape, _classes[method.input_type.rpartition(".")[2]], _classes[method.output_type.rpartition(".")[2]]


class Stub:
    """Has one callable for each method of the service."""

    def __init__(self, channel: grpc.Channel) -> None:
        self._calls = {}
        for method in _service.method:
            shape, request, response = _describe(method)
            self._calls[method.name] = getattr(channel, shape)(
                f"/{SERVICE}/{method.name}",
                request_serializer=request.SerializeToString,
                response_deserializer=response.FromString,
            )

    def __getattr__(self, name: str) -> Any:
        return self._calls[name]


def handler(behaviours: dict[str, Any]) -> grpc.GenericRpcHandler:
    """`behaviours` maps each method's name to a function of the request, or requests, and the context."""
    handlers = {}
    for method in _service.method:
        shape, request, response = _describe(method)
        handlers[method.name] = getattr(grpc, f"{shape}_rpc_method_handler")(
            behaviours[method.name], request.FromString, response.SerializeToString
        )
    return grpc.method_handlers_generic_handler(SERVICE, handlers)
