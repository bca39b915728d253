"""Says in words which CPU path runs, and why. It compiles nothing."""

from mgreduce._backends.compiled import libraries, toolchain
from mgreduce._backends.compiled.kernel import as_folded_elements, is_large_enough
from mgreduce._backends.compiled.source import program_of, why_not_compiled
from mgreduce._core.request import Request


def describe_path() -> str:
    """Says how this machine reduces on the CPU: with NumPy and why, or with which compiler."""
    if isinstance(compiler := _compiler(), str):
        return f"NumPy, since {compiler}"
    when = "always" if libraries.mode() == "always" else "for large inputs"
    return f"compiled {when}, by {compiler.command[0]} {compiler.version}"


def why_twins(request: Request, elements: int) -> str | None:
    """Why NumPy would run a job of so many elements, or None if compiled code would."""
    if not (program := program_of(request)):
        return why_not_compiled(request)
    if libraries.mode() == "never":
        return str(_compiler())
    if not is_large_enough(elements := as_folded_elements(request, elements)):
        return "the input is small"
    if libraries.LIBRARIES.has(program.source):
        return None
    if isinstance(compiler := _compiler(), str):
        return compiler
    step = libraries.step_for(elements)
    if step == libraries.LEAST_TO_WAIT or (step and compiler.cached(program.source)):
        return None
    return "the work doesn't yet repay compiling"


def _compiler() -> toolchain.Compiler | str:
    """Returns the compiler, or the reason why there is none to use."""
    if libraries.mode() == "never":
        return f"{libraries.VARIABLE} is 'never'"
    if not (command := toolchain.find_command()):
        return "no C++ compiler was found"
    try:
        failure = libraries.LIBRARIES.failure
        return f"compiling failed: {failure}" if failure else toolchain.compiler_for(command)
    except toolchain.CompilerError as error:
        return f"compiling failed: {error}"
