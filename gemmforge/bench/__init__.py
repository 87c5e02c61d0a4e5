"""Times gemmforge beside its peers on a GPU. Only `cli` and `shapes` can be imported without torch."""
