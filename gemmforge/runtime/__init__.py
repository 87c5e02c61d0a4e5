"""From a call on arrays to launches: operands, the choice of an entry, caches, manifests and the C launcher."""
