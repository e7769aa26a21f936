"""The ``spotfield`` command. Nothing slow is imported until the arguments are known to be right."""

import gc
import sys
import warnings
from collections.abc import Sequence

from spotfield._cli._arguments import in_option_names, parse

# Allocations between Python's searches for cycles. At its own 700, they take a seventh of importing and compiling.
_SEARCH_EVERY = 200_000


def command() -> int:
    """`main` in a process of its own."""
    gc.set_threshold(_SEARCH_EVERY)
    status = main(own_process=True)
    gc.freeze()  # or Python would search everything several times more as it exits
    return status


def main(argv: Sequence[str] | None = None, *, own_process: bool = False) -> int:
    """Run the command and return its exit status."""
    args = parse(sys.argv[1:] if argv is None else argv)
    try:
        with warnings.catch_warnings():
            if not args.debug:
                warnings.simplefilter("ignore")  # They are other libraries' notes to programmers.
            from spotfield._cli._run import execute

            print(execute(args, own_process=own_process))
    except KeyboardInterrupt:
        print("spotfield: interrupted", file=sys.stderr)
        return 130
    except Exception as error:
        if args.debug:
            raise
        if isinstance(error, ValueError | OSError | RuntimeError | MemoryError):
            message = in_option_names(str(error), args)
        else:
            message = f"{type(error).__name__}: {error}. Run again with --debug to see where it happened."
        print(f"spotfield: error: {message}", file=sys.stderr)
        return 1
    return 0
