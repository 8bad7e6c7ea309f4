source_root()
