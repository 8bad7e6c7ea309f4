"""A node's NodeResourceTopology and Device objects, worked out from its reports. No I/O."""
