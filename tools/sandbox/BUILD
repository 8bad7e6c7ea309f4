component()
