"""Back-end passes for plugins to compose: a program on virtual registers, scheduled, allocated, waited and padded."""
