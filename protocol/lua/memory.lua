return cmsgpack.pack({read_memory()})
