"""The probe that calls a marked test. The fork server imports this module, and so pytest, once for all ranks."""

import io
import sys
import traceback
import unittest
from collections.abc import Iterator
from typing import Any

import pytest

from harness.pytest_plugin.pickled_test import PickledTest
from harness.rank.context import Context
from harness.seeding import seed_everything


def call_test(context: Context, options: dict[str, Any]) -> Iterator[dict[str, Any]]:
    pickled = PickledTest.unpacked(options["pickled"])
    try:
        test, parameters = pickled.load()
        # With one seed for all, a collective that does nothing would pass on random inputs.
        seed_everything(context.seed, data_parallel_rank=context.rank)
        returned = test(**parameters, **{name: getattr(context, name) for name in pickled.from_the_rank})
        if returned is not None:
            pytest.fail(f"the test returned {returned!r}, but a test must return None; did you mean to assert it?")
    except (pytest.skip.Exception, unittest.SkipTest) as request:
        yield {"outcome": "skipped", "text": str(request)}
    except pytest.xfail.Exception as request:
        yield {"outcome": "xfailed", "text": str(request)}
    except BaseException as error:
        yield {"outcome": "failed", "text": _traceback(error)}
        sys.stderr.flush()
        sys.stderr = io.StringIO()  # the rank would print it again, with the harness's frames
        raise
    else:
        yield {"outcome": "passed", "text": ""}


def _traceback(error: BaseException) -> str:
    frames = error.__traceback__
    return "".join(traceback.format_exception(type(error), error, frames and (frames.tb_next or frames)))
