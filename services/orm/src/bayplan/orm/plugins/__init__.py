"""External resource plugins, on Katalyst's resourceplugin.v1alpha1 protocol.

A plugin comes in through `registration` and is kept in the `registry`. While a container waits, the
`broker` asks plugins for hints and allocations. Afterwards `sync` makes the calls that nothing
waits for. A plugin is *expected* while it is registered, and for a time after it has left.
"""
