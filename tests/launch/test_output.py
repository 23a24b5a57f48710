from mpt.launch.output import OutputRelay
from mpt.launch.workers.state import GroupState, WorkerState


class Lines(list):
    print = list.append

    def refresh(self):
        pass


def test_output_is_shown_in_whole_lines_and_a_progress_bar_as_it_ends():
    lines = Lines()
    relay = OutputRelay(lines)
    for chunk in [(0, "hal"), (1, "10%\r50%"), (0, "f\r"), (0, "\n"), (1, "\r100%\nrest")]:
        relay.show([GroupState(workers=[WorkerState(rank=0, world_size=2)], output=[chunk])])
    relay.flush()
    assert lines == ["[rank 0] half", "[rank 1] 100%", "[rank 1] rest"]


def test_a_view_that_breaks_does_not_end_the_run(capsys):
    class Broken(Lines):
        def refresh(self):
            raise KeyError("oops")

    relay = OutputRelay(Broken())
    relay.show([])
    relay.say("still here")
    assert "still here" in capsys.readouterr().err
