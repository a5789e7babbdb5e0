"""`python -m hyperdn_lib` runs the `hyperdn` command."""

from hyperdn_lib.cli import main

if __name__ == "__main__":
    main()
