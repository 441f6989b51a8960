import pytest
from hypothesis import settings

pytest.register_assert_rewrite("reference")

settings.register_profile("repeatable", deadline=None, derandomize=True, max_examples=300)
settings.load_profile("repeatable")
