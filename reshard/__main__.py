"""The way into the `reshard` command."""

from typing import NoReturn

from reshard._core.collector import stop_collecting


def main() -> NoReturn:
    stop_collecting()  # Before the imports, in which collections would take 3 ms and free nothing.
    from reshard import _cli

    _cli.main()


if __name__ == "__main__":
    main()
