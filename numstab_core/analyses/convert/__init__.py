"""`convert`: a checkpoint or a graph, written again in other formats."""
