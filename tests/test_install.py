"""The package as users get it: from a wheel or a git URL, outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import mgreduce

CHECKOUT = Path(__file__).parents[1]
# The test environment has the dependencies and the build back end, so nothing is downloaded.
OFFLINE = ("--no-deps", "--no-build-isolation", "--no-index", "--disable-pip-version-check")


def run(*command, **options):
    finished = subprocess.run(command, capture_output=True, text=True, **options)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def kernel_sources(root):
    paths = [*root.glob("mgreduce/**/*.cuh"), *root.glob("mgreduce/**/*.h")]
    return {path.relative_to(root).as_posix() for path in paths}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A copy of the working tree, so that uncommitted changes are tested too."""
    pytest.importorskip("hatchling")
    copy = tmp_path_factory.mktemp("project")
    shutil.copytree(CHECKOUT / "mgreduce", copy / "mgreduce")
    for path in CHECKOUT.iterdir():
        if path.is_file() and path.name != ".git":
            shutil.copy(path, copy)
    return copy


@pytest.fixture(scope="module")
def wheel(project, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", folder, project)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def git_url(project):
    identity = ("-c", "user.name=Test", "-c", "user.email=test@example.invalid")
    # Neither the user's git configuration nor a calling hook's repository may leak in.
    isolated = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    for step in (("init",), ("add", "."), ("commit", "--message", "Test")):
        run("git", *identity, *step, cwd=project, env=isolated)
    return f"git+{project.as_uri()}"


def test_wheel_holds_every_kernel_source_and_only_the_package(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    assert kernel_sources(CHECKOUT)
    assert {name for name in names if name.endswith((".cuh", ".h"))} == kernel_sources(CHECKOUT)
    top_level = {name.split("/")[0] for name in names}
    assert top_level == {"mgreduce", f"mgreduce-{mgreduce.__version__}.dist-info"}


@pytest.mark.parametrize("origin", ["wheel", "git_url"])
def test_works_when_installed_elsewhere(request, tmp_path, origin):
    site = tmp_path / "site"
    requirement = request.getfixturevalue(origin)
    run(sys.executable, "-m", "pip", "install", *OFFLINE, "--target", site, requirement)
    search_path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    elsewhere = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": search_path}}
    script = """
import dask.array, mgreduce
print(mgreduce.__file__)
print(mgreduce.sum(dask.array.arange(101, chunks=7)).compute())
"""
    location, total = run(sys.executable, "-c", script, **elsewhere).splitlines()
    assert Path(location).is_relative_to(site)
    assert total == "5050"
    assert kernel_sources(site) == kernel_sources(CHECKOUT)
    assert mgreduce.__version__ in run(site / "bin" / "mgreduce", "--version", **elsewhere)


def test_a_users_mypy_sees_the_signatures(wheel, tmp_path):
    pytest.importorskip("mypy")
    # mypy trusts an installed package only if it says that it is typed.
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    [site] = tmp_path.glob("env/lib/*/site-packages")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    lines = ["import mgreduce", "mgreduce.std([1], axsi=0)", "mgreduce.summ([1])"]
    lines += ["mgreduce.max([1], device='cuda')", "mgreduce.std([1], axis=[0], ddof=1)"]
    lines += [f"mgreduce.{name}" for name in mgreduce.__all__]
    (tmp_path / "user.py").write_text("\n".join(lines))
    command = [sys.executable, "-m", "mypy", "--python-executable", "env/bin/python", "user.py"]
    bare = {"PATH": os.environ["PATH"]}
    report = subprocess.run(command, cwd=tmp_path, env=bare, capture_output=True, text=True).stdout
    found = re.findall(r"user.py:(\d+): error: .*\[(.+)\]", report)
    assert found == [("2", "call-arg"), ("3", "attr-defined"), ("4", "arg-type")], report


def test_import_loads_no_gpu_package():
    script = """
import sys
sys.modules["cupy"] = None  # Dask would import it wherever it is installed.
import dask.array, distributed
del sys.modules["cupy"]
import mgreduce, mgreduce._cli
print(*sys.modules)
"""
    loaded = set(run(sys.executable, "-c", script).split())
    assert not loaded & {"cupy", "dask_cuda", "numba.cuda", "matplotlib"}


@pytest.mark.gpu
def test_import_starts_no_cuda_context():
    script = """
import ctypes, mgreduce
context = ctypes.c_void_p()
ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context))
print(context.value)
"""
    assert run(sys.executable, "-c", script).strip() == "None"
