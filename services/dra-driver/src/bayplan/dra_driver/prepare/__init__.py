"""Kubelet's calls, and the repairs between them. `preparer.Preparer.prepare` is the main path."""
