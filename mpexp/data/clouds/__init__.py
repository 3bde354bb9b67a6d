"""Point clouds, from synthetic scenes or LAS files to padded batches of cells and neighbour tables."""
