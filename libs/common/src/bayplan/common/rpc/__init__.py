"""gRPC, with health checking, reflection, metrics and traces on every server."""
