"""The caller's choice of how far to decode a file's values, applied before files are joined."""

from dataclasses import replace

from mgreduce._files.contents import Contents, Variable
from mgreduce._files.decoded import DecodedSource
from mgreduce._files.errors import printable
from mgreduce._files.keyword_spelling import switched_off, switched_on


def decoded_as(contents: Contents, var: str | None, raw: bool, valid_range: bool) -> Contents:
    """The contents, with the values that these keywords of `open_volume` ask for.

    Coordinates stay decoded under `raw`, since they order files and label results, unless one is
    the variable that was asked for.
    """
    default = contents.default
    asked_for = printable(var).strip("/") if var else default and default.name
    variables = []
    for variable in contents.variables:
        is_coordinate = variable.is_coordinate or variable.referenced or variable.name == "time"
        if not raw:
            variables.append(_within_valid_range(variable) if valid_range else variable)
        elif is_coordinate and variable.name != asked_for:
            variables.append(_without_suspect(variable))
        else:
            variables.append(as_stored(variable))
    return replace(contents, variables=variables)


def raw_advice() -> str:
    """The sentence that ends every error about a variable's `doubt`."""
    return f"For the values as they are stored, give {switched_on('raw')}"


def as_stored(variable: Variable) -> Variable:
    """The variable with no scale, fill value, valid range or mask, and so with no doubt."""
    source, units = variable.source, variable.units
    if isinstance(source, DecodedSource) and (source.scale, source.offset) != (1, 0):
        units = None  # They are those of the scaled values.
    return replace(variable, source=source.undecoded(), units=units, doubt=None)


def _without_suspect(variable: Variable) -> Variable:
    if isinstance(variable.source, DecodedSource):
        return replace(variable, source=replace(variable.source, suspect=None))
    return variable


def _within_valid_range(variable: Variable) -> Variable:
    if variable.doubt or not variable.within_valid_range:
        return variable
    try:
        return replace(variable, source=variable.within_valid_range())
    except ValueError as error:
        advice = f"give {switched_off('valid_range')} to ignore it"
        return replace(variable, doubt=f"has a faulty valid range ({error}): {advice}")
