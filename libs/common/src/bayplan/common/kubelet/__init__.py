"""Kubelet, from outside: its folders, its PodResources socket and its HTTPS API."""
