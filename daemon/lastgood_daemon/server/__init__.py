"""The gRPC service, who may call it, and the daemon's life cycle."""
