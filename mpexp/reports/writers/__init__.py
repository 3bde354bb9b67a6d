"""Each output has one writer, which knows the blocks of a document and nothing of the result that they tell."""
