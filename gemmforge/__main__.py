"""`python -m gemmforge` is the `gemmforge` command."""

from gemmforge.cli import main

main()
