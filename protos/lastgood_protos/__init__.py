"""The gRPC schema, loaded from a descriptor set so that it imports on protobuf 3.20 and later."""
