import pytest
from hypothesis import settings

import tilewright as tw

pytest.register_assert_rewrite("reference", "attention_reference", "launching")

settings.register_profile("repeatable", deadline=None, derandomize=True, max_examples=300)
settings.load_profile("repeatable")


@pytest.fixture
def batch_invariant():
    threads = tw.get_num_threads()
    tw.set_batch_invariant(True)
    yield
    tw.set_batch_invariant(False)
    tw.set_num_threads(threads)
