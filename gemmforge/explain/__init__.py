"""`gemmforge explain`: why a strategy won, why others did not, and where the cycles go."""
