"""The side that kubelet sees: two sockets, registration, and the gRPC protocols."""
