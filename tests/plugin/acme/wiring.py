"""The family's half that runs beside a bundle."""

import contextlib

from pipeline import InputError
from pipeline.wiring import redirected


def route(model, wiring, calls):
    return redirected(model, wiring["method"], lambda original, signal: calls["step"]({"signal": signal}))


def model_of(given):
    return getattr(given, "refiner", given)


@contextlib.contextmanager
def checked(model, metadata, components):
    if model.rounds != metadata["rounds"]:
        raise InputError(f"the bundle was verified for {metadata['rounds']} rounds, not {model.rounds}.")
    yield
