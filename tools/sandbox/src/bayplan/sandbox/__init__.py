"""A real, throwaway Kubernetes node."""
