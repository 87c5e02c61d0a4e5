"""Times gemmforge beside its peers on a GPU. `cli`, `shapes` and `report` can be imported without torch."""
