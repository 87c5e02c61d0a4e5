"""Reads final assembly text for the emulator and the checkers. The generator uses nothing in here."""
