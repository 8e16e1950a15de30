"""A GPU's clocks, temperature and throttling, where NVML knows the GPU."""

from typing import Any

from arenad.server.core.device import DeviceInfo
from arenad.shared.results import Conditions

# NVML's reasons for a low clock that spoil a sample. Its power cap is left out: a busy GPU is always at that.
_THROTTLES = {0x8: "a hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "the power brake"}


class Sensors:
    def __init__(self, info: DeviceInfo) -> None:
        self._nvml: Any = None
        if info.kind == "gpu" and info.uuid:
            try:
                import pynvml

                try:
                    self._device = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{info.uuid}")
                except pynvml.NVMLError_Uninitialized:
                    pynvml.nvmlInit()
                    self._device = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{info.uuid}")
                self._nvml = pynvml
            except Exception:  # No package, no library, or another maker's GPU.
                pass

    def read(self) -> Conditions | None:
        if not (nvml := self._nvml):
            return None
        try:
            reasons = nvml.nvmlDeviceGetCurrentClocksThrottleReasons(self._device)
            return Conditions(
                nvml.nvmlDeviceGetClockInfo(self._device, nvml.NVML_CLOCK_SM),
                nvml.nvmlDeviceGetClockInfo(self._device, nvml.NVML_CLOCK_MEM),
                nvml.nvmlDeviceGetTemperature(self._device, nvml.NVML_TEMPERATURE_GPU),
                " and ".join(sorted({cause for bit, cause in _THROTTLES.items() if reasons & bit})),
            )
        except nvml.NVMLError:
            self._nvml = None
            return None
