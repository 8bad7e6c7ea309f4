"""Offers inventory devices to kubelet as extended resources."""
