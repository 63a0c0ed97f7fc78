from engine.results import Choice, Delta, Result
from fleet.streams.frames import JobStream
from producer.commands.stream_display import print_stream


def delta(job, offset, text):
    return JobStream("run", job, 1, 1).delta(Delta(0, offset, text))


def done(job, reason="stop"):
    return JobStream("run", job, 1, 1).done(Result(status="succeeded", choices=(Choice(0, "", reason),)))


def test_interleaved_jobs_are_printed_one_after_another(capsys):
    events = [
        delta("a", 0, "The "),
        delta("b", 0, "A "),
        delta("c", 0, "wrong"),
        delta("b", 2, "bee"),
        done("b", "length"),
    ]
    events += [delta("c", 0, "Sea"), delta("a", 4, "ant"), done("a"), delta("c", 3, "weed"), done("c")]
    print_stream(events, one_job=False)
    assert capsys.readouterr().out == "=== a\nThe ant\n=== b\nA bee (length)\n=== c\nSeaweed\n"


def test_a_long_job_does_not_hold_back_many_finished_ones(capsys):
    others = [event for i in range(101) for event in (delta(str(i), 0, "x"), done(str(i)))]
    print_stream([delta("a", 0, "one"), *others, delta("a", 3, "two"), done("a")], one_job=False)
    out = capsys.readouterr().out
    assert out.startswith("=== a\none ...\n=== 0\nx\n")
    assert out.endswith("=== 100\nx\n=== a, continued\ntwo\n")
