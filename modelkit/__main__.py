"""`python -m modelkit` is the `modelkit` command."""

from modelkit.cli import main

if __name__ == "__main__":
    main()
