"""Arguments in, exit code out."""

import signal
import sys
import traceback
from collections.abc import Sequence

from harness.cli.streams import complain, guarded_streams
from harness.errors import HarnessError, Interrupted, Unverified

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> int:
    with guarded_streams():
        try:
            from harness.cli.app import dispatch

            code = dispatch(sys.argv[1:] if arguments is None else arguments)
            sys.stdout.flush()
            return code
        except Unverified as error:
            complain("\n".join(filter(None, [error.message, error.hint])), "unverified")
            return error.exit_code
        except HarnessError as error:
            complain(str(error))
            return error.exit_code
        except (Interrupted, KeyboardInterrupt) as interruption:
            complain("interrupted", "harness")
            return getattr(interruption, "exit_code", 128 + signal.SIGINT)
        except Exception:
            complain(f"the harness itself failed, which says nothing about your set-up:\n{traceback.format_exc()}")
            return HarnessError.exit_code
