"""Reads a finished zebin back, for the checkers and the emulator. It shares nothing with the generator."""
