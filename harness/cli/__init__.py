"""Arguments in, exit code out. Nothing is imported before Ctrl-C is looked after."""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

__all__ = ["main"]

_HARNESS_FAILED = 4
_INTERRUPTED = 130


def main(arguments: "Sequence[str] | None" = None) -> int:
    try:
        return _main(sys.argv[1:] if arguments is None else arguments)
    except KeyboardInterrupt:
        print("harness: interrupted", file=sys.stderr)
        return _INTERRUPTED
    except Exception as error:  # `print_error` itself failed, as when a dependency does not import
        print(f"error: the harness cannot start; reinstall it. The cause was {error!r}", file=sys.stderr)
        return _HARNESS_FAILED


def _main(arguments: "Sequence[str]") -> int:
    import traceback

    from harness.cli.streams import print_error
    from harness.errors import HarnessError, Interrupted, Unverified

    try:
        from harness.cli.app import dispatch

        return dispatch(arguments)
    except Unverified as error:
        print_error("\n".join(filter(None, [error.message, error.hint])), "unverified")
        return error.exit_code
    except HarnessError as error:
        print_error(str(error))
        return error.exit_code
    except Interrupted as interruption:
        print_error("interrupted", "harness")
        return interruption.exit_code
    except Exception as error:
        # Python and pydantic wrap an interruption that strikes while a class is being built.
        if isinstance(error.__cause__ or error.__context__, KeyboardInterrupt) or "KeyboardInterrupt" in str(error):
            raise KeyboardInterrupt from None
        print_error(
            "the harness itself failed, which says nothing about your script or machine. "
            f"Please report it with this traceback:\n{traceback.format_exc()}"
        )
        return _HARNESS_FAILED
