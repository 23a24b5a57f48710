from tests.support.run_fixtures import inspect, scripted  # noqa: F401
