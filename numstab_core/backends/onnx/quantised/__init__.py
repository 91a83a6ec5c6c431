"""The layers of a graph that can be quantised, and running it with some of them rounded."""
