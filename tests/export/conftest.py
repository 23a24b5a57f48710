from tests.inference.conftest import mpt, train  # noqa: F401
