import subprocess
import sys
from pathlib import Path

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet

from lastgood_protos import v1
from tests.support.jobs import ROOT

SHIPPED = FileDescriptorSet.FromString(v1.DESCRIPTORS.read_bytes()).file[0]


def compiled(folder, name, output):
    pytest.importorskip("grpc_tools")
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{folder}", f"--descriptor_set_out={output}", name]
    subprocess.run(protoc, check=True)
    return FileDescriptorSet.FromString(output.read_bytes()).file[0]


def promises(file):
    """All that a peer of that version relies on."""

    def of_message(message, scope):
        name = f"{scope}.{message.name}"
        yield from ((name, f.name, f.number, f.type, f.type_name, f.label, f.proto3_optional) for f in message.field)
        yield from ((name, kind.name, value.name, value.number) for kind in message.enum_type for value in kind.value)
        for nested in message.nested_type:
            yield from of_message(nested, name)

    methods = {
        (service.name, m.name, m.input_type, m.output_type, m.client_streaming, m.server_streaming)
        for service in file.service
        for m in service.method
    }
    return methods | {promise for message in file.message_type for promise in of_message(message, file.package)}


def test_the_shipped_descriptors_match_the_proto_file(tmp_path):
    current = compiled(ROOT / "protos", "lastgood/v1/watchdog.proto", tmp_path / "v1.binpb")
    assert current == SHIPPED, "run `make protos`"


def test_fields_and_methods_are_only_added(tmp_path):
    frozen = promises(compiled(Path(__file__).parent, "frozen_v1.proto", tmp_path / "v1.binpb"))
    assert len(frozen) > 90
    assert frozen - promises(SHIPPED) == set()
