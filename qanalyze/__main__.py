"""`python -m qanalyze`."""

from qanalyze.cli.main import main

main()
