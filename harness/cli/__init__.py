"""Arguments in, exit code out. Nothing is imported before Ctrl-C is looked after."""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

__all__ = ["main"]

_INTERRUPTED = 130


def main(arguments: "Sequence[str] | None" = None) -> int:
    try:
        return _main(sys.argv[1:] if arguments is None else arguments)
    except KeyboardInterrupt:
        print("harness: interrupted", file=sys.stderr)
        return _INTERRUPTED


def _main(arguments: "Sequence[str]") -> int:
    import traceback

    from harness.cli.streams import complain, guarded_streams
    from harness.errors import HarnessError, Interrupted, Unverified

    with guarded_streams():
        try:
            from harness.cli.app import dispatch

            code = dispatch(arguments)
            sys.stdout.flush()
            return code
        except Unverified as error:
            complain("\n".join(filter(None, [error.message, error.hint])), "unverified")
            return error.exit_code
        except HarnessError as error:
            complain(str(error))
            return error.exit_code
        except Interrupted as interruption:
            complain("interrupted", "harness")
            return interruption.exit_code
        except Exception as error:
            # Python and pydantic wrap an interruption that strikes while a class is being built.
            if isinstance(error.__cause__ or error.__context__, KeyboardInterrupt) or "KeyboardInterrupt" in str(error):
                raise KeyboardInterrupt from None
            complain(f"the harness itself failed, which says nothing about your set-up:\n{traceback.format_exc()}")
            return HarnessError.exit_code
