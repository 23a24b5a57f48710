import pytest

from mpt.errors import InputError
from mpt.launch.multinode.cluster import parse_cluster


@pytest.mark.parametrize(
    "options",
    [
        (0, None, None),
        (1, 1, None),
        (2, 2, "a:1"),
        (2, None, "a:1"),
        (2, 0, None),
        (2, 0, "a"),
        (2, 0, "a:70000"),
    ],
)
def test_bad_host_options_are_refused(options):
    with pytest.raises(InputError):
        parse_cluster(*options)


def test_an_ipv6_endpoint_keeps_its_brackets():
    cluster = parse_cluster(2, 1, "[::1]:29400")
    assert (cluster.host, cluster.endpoint(5)) == ("::1", "[::1]:5")
