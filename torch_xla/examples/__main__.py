"""List the recipes, or check this installation by running each of them for a few steps."""

import argparse
import signal

from torch_xla.examples.support.smoke import PACKAGE, find_recipes, smoke


def main() -> int:
    recipes = find_recipes()
    parser = argparse.ArgumentParser(prog=f"python -m {PACKAGE}", description=__doc__)
    parser.add_argument("--smoke", nargs="*", choices=recipes, metavar="RECIPE", help="run these recipes, or all")
    parser.add_argument("--timeout", type=int, default=300, metavar="SECONDS", help="for each recipe (default: 300)")
    args = parser.parse_args()
    if args.timeout < 1:
        parser.error("--timeout must be at least 1")
    if args.smoke is not None:
        return 0 if smoke(args.smoke or list(recipes), args.timeout) else 1

    width = max(map(len, recipes))
    for name, summary in recipes.items():
        print(f"{name:<{width}}  {summary}")
    print(f"\nRun one:   python -m {PACKAGE}.RECIPE [--help]\nCheck all: python -m {PACKAGE} --smoke")
    return 0


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwinds as Ctrl-C does, and so stops a running recipe
    raise SystemExit(main())
