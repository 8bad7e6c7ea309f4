"""The release. pyproject.toml reads it from here, since a PEX has no package metadata."""

VERSION = "0.2.0"
