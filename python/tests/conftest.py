import importlib
import os

import pytest
from hypothesis import settings

import tilewright as tw

pytest.register_assert_rewrite("reference", "attention_reference", "launching", "generating")
pytest_plugins = ["generating"]

settings.register_profile("repeatable", deadline=None, derandomize=True, max_examples=300)
settings.load_profile("repeatable")


def pytest_sessionstart():
    """Elsewhere the tests that need these are skipped without them. In CI that hides faults."""
    for name in ("torch", "transformers", "peft") if os.environ.get("CI") else ():
        try:
            importlib.import_module(name)
        except ImportError as error:
            raise pytest.UsageError(f"CI is set, so {name} must be there: {error}") from None


@pytest.fixture
def batch_invariant():
    threads = tw.get_num_threads()
    tw.set_batch_invariant(True)
    yield
    tw.set_batch_invariant(False)
    tw.set_num_threads(threads)


@pytest.fixture
def layer_calls(monkeypatch):
    """Counts the layers that are called or recorded, and not replayed."""
    calls, native = [], tw._native._transformer_layer

    def counted(*arguments):
        calls.append(arguments[1])
        native(*arguments)

    monkeypatch.setattr(tw._native, "_transformer_layer", counted)
    return calls
