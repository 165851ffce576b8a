"""hearthd's own CPU kernels: C++ sources, their build, and the check that they pass before use."""
