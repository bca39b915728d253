"""`mgreduce run`, against what `python` does with the same script."""

import json
import re
import signal
import subprocess
import sys
import textwrap

import pytest

from mgreduce._cli import main

PYTHON, RUN = [sys.executable], [sys.executable, "-m", "mgreduce", "run"]


@pytest.fixture
def script(tmp_path):
    """Writes a script, and returns a function that runs it from the folder above its own."""

    def write(text):
        (tmp_path / "code").mkdir()
        (tmp_path / "code" / "neighbour.py").write_text("ANSWER = 42")
        (tmp_path / "code" / "job.py").write_text(textwrap.dedent(text))

        def run(command, *arguments, given=""):
            line = [*command, "code/job.py", *arguments]
            options = {"capture_output": True, "text": True, "timeout": 120}
            return subprocess.run(line, cwd=tmp_path, input=given, **options)

        return run

    return write


def outcome(finished):
    return finished.returncode, finished.stdout, finished.stderr


def test_a_script_finds_what_python_gives_it(script):
    run = script("""
        import atexit, gc, json, os, pickle, signal, sys, warnings
        import neighbour

        def function():
            pass

        def is_pickled_by_name():
            return pickle.loads(pickle.dumps(function)) is function

        handlers = [str(signal.getsignal(s)) for s in (signal.SIGINT, signal.SIGTERM)]
        print(json.dumps([
            __name__, __file__, sys.argv[1:], os.path.abspath(sys.argv[0]), sys.path, input(),
            neighbour.ANSWER, is_pickled_by_name(), handlers, gc.isenabled(), sys.stdout.errors,
        ]))
        warnings.warn("as Python words it")
        atexit.register(lambda: print(is_pickled_by_name()))
        sys.exit(7)
    """)
    arguments = "--help", "--report", "--", "-x", "--version", "two words", ""
    ours, python = (run(command, *arguments, given="typed\n") for command in (RUN, PYTHON))
    assert outcome(ours) == outcome(python)
    assert ours.returncode == 7
    assert json.loads(ours.stdout.splitlines()[0])[2] == [*arguments]


@pytest.mark.parametrize(
    ("text", "status"),
    [
        ("def read():\n    open('nowhere')\nread()", 1),
        ("def broken(:", 1),
        ("raise SystemExit('a message')", 1),
        ("import signal\nsignal.raise_signal(signal.SIGINT)", -signal.SIGINT),
        ("import sys\nsys.excepthook = lambda *error: print(error[2].tb_lineno)\n1 / 0", 1),
    ],
)
def test_a_script_fails_as_under_python(script, text, status):
    run = script(text)
    ours = run(RUN)
    assert outcome(ours) == outcome(run(PYTHON))
    assert ours.returncode == status


def test_the_report_follows_a_failure_under_strict(script):
    finished = script("""
        import dask.array as da
        x = da.arange(10, chunks=3)
        print(x.sum().compute())
        da.topk(x, 2)
    """)([*RUN, "--report", "--strict"])
    assert (finished.returncode, finished.stdout) == (1, "45\n")
    order = r"^Traceback.*job.py.*NotImplementedError.*Taken over by mgreduce: sum \(1\).*topk"
    assert re.search(order, finished.stderr, re.DOTALL)


def test_a_script_starts_a_cluster_of_processes(script):
    finished = script("""
        import dask.array as da
        from distributed import Client

        def doubled(chunk):
            return 2 * chunk

        if __name__ == "__main__":
            with Client(n_workers=1, threads_per_worker=1, dashboard_address=None):
                print(da.arange(100, chunks=10).map_blocks(doubled).sum().compute())
    """)([*RUN, "--report"])
    assert (finished.returncode, finished.stdout) == (0, "9900\n"), finished.stderr
    assert finished.stderr.count("Taken over by mgreduce: sum (1)") == 1


def test_a_missing_script_is_one_line(tmp_path, capsys):
    assert main(["run", str(tmp_path / "nothing.py")]) == 2
    assert re.fullmatch(
        r"mgreduce: error: there is no script .*nothing.py'\n", capsys.readouterr().err
    )


@pytest.mark.parametrize("arguments", [[], ["--report"], ["--rep", "job.py"]])
def test_wrong_usage(arguments):
    with pytest.raises(SystemExit, match="2"):
        main(["run", *arguments])
