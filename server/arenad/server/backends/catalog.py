"""The list of back ends. Reading it imports none of them, so the config and the command line can."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from arenad.server.backends.cuda.presence import extra_for_driver


@dataclass(frozen=True)
class Backend:
    module: str  # has `discover(support) -> list[Device]`
    # Names the extra that brings its packages, or raises `Unavailable` where importing them would be a waste of time.
    find_extra: Callable[[], str] = lambda: ""
    driver_packages: tuple[str, ...] = ()  # how the names start of the packages through which it reaches a driver

    @property
    def needs_driver(self) -> bool:
        return bool(self.driver_packages)


BACKENDS: Mapping[str, Backend] = {
    "cuda": Backend(
        "arenad.server.backends.cuda.device",
        extra_for_driver,
        ("cupy", "cuda-bindings", "nvidia-cuda-nvrtc", "nvidia-nvjitlink"),
    ),
    "opencl": Backend("arenad.server.backends.opencl.device", lambda: "opencl", ("pyopencl",)),
    "cpu": Backend("arenad.server.backends.cpu.device"),
}
