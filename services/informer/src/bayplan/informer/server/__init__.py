"""The service around the library: replicas, their shares of the nodes, and the gRPC API."""
