"""`python -m braze`."""

from braze.cli import main

main()
