"""Feature maps: the graph that defines them, and its execution tile by tile."""
