from mpt.runs import units


def test_units_round_into_the_next_one():
    assert [units.count(v) for v in (999, 999.9, 999_999)] == ["999", "1k", "1M"]
    assert [units.duration(v) for v in (0.9999, 59.99, 3599.9)] == ["1.0 s", "1 min 00 s", "1 h 00 min"]
    assert [units.number(v) for v in (0, -3e-4, 65536, 1.5e12, float("nan"))] == [
        "0",
        "-3e-4",
        "65,536",
        "1.5e12",
        "–",
    ]
