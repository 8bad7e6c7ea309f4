"""The checks of `bayplan doctor`. Each only reads, and gives findings."""
