"""The algorithms, which name no architecture."""
